"""The sizes of the replay method of timing, which the tuner and the standalone runner share."""

MAX_CALLS = 256
REPLAY_US = 1000  # long enough that the gap between replays does not count
MAX_REPLAY_US = 10_000  # a contender this slow gains nothing from L2, so it need not finish a lap


def l2_multiple(m: int) -> int:
    """How many times the copies of a weight should overflow L2.

    L2 keeps up to its own size of them from one lap to the next, whatever their total. That hardly
    matters when MMAs are the limit, but it would flatter a kernel that is limited by memory.
    """
    return 32 if m <= 512 else 4
