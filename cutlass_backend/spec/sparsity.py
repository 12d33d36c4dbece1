"""The sizes of a 2:4 weight in CUTLASS's sm90 layout, for a tile depth of 128 or more. runtime/sparse.py fills it."""

ATOM_CHANNELS, ATOM_DEPTH = 64, 128  # metadata comes in atoms that cover this much of N and K
METADATA_BYTES = 16  # of one channel in one atom
SEMI_STRUCTURED_CHANNELS, SEMI_STRUCTURED_DEPTH = 32, 32  # the same for CUTLASS 2.x


def kept_values(k: int) -> int:
    """Of one channel: two of every four, and of a last group that K cuts short."""
    return (k + 3) // 4 * 2


def metadata_shape(n: int, k: int) -> tuple[int, int]:
    """In bytes. A row holds the atoms of all channels at one depth."""
    return (k + ATOM_DEPTH - 1) // ATOM_DEPTH, (n + ATOM_CHANNELS - 1) // ATOM_CHANNELS * ATOM_CHANNELS * METADATA_BYTES


def semi_structured_shape(n: int, k: int) -> tuple[int, int]:
    """In bytes, of the metadata that CUTLASS 2.x reads. torch holds the same memory as int16 [N, K / 16]."""
    return -(-k // SEMI_STRUCTURED_DEPTH), -(-n // SEMI_STRUCTURED_CHANNELS) * SEMI_STRUCTURED_CHANNELS * 4
