"""Runs checks on two real ranks, which are started once for many."""

import multiprocessing.connection
import os
import traceback
import warnings
from datetime import timedelta

import torch
from torch import distributed

from cutlass_backend import CutlassBackendWarning

_PATIENCE = 240


def _serve(rank, store, device, pipe):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1", RANK=str(rank), WORLD_SIZE="2", LOCAL_RANK="0")
    torch.set_num_threads(1)
    if device == "cuda":
        torch.cuda.set_device(0)
    # NCCL refuses two ranks on one GPU, and gloo takes CUDA tensors too.
    timeout = timedelta(seconds=_PATIENCE // 2)
    distributed.init_process_group(
        "cpu:gloo,cuda:gloo" if device == "cuda" else "gloo",
        init_method=f"file://{store}",
        rank=rank,
        world_size=2,
        timeout=timeout,
    )
    while True:
        job = pipe.recv()
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("error", CutlassBackendWarning)
                job[0](*job[1:])
            pipe.send(None)
        except BaseException:
            pipe.send(f"rank {rank}: {traceback.format_exc()}")


def gathering_on_the_cpu(check, *arguments):
    """Runs a check with DTensor's gathers and scatters routed through the CPU, since gloo crashes on CUDA tensors."""
    ops = torch.ops._c10d_functional

    def on_the_cpu(op):
        return lambda x, *others: ops.wait_tensor(op(x.cpu(), *others)).to(x.device)

    with torch.library._scoped_library("_c10d_functional", "IMPL") as library:
        for name in ("all_gather_into_tensor", "reduce_scatter_tensor"):
            library.impl(name, on_the_cpu(getattr(ops, name)), "CUDA")
        check(*arguments)


class Ranks:
    def __init__(self, folders, device="cpu"):
        self._folders, self._device, self._workers = folders, device, []

    def run(self, check, *arguments):
        """Calls a module's function on both ranks, and fails if either does."""
        if not self._workers:
            context, store = multiprocessing.get_context("spawn"), self._folders.mktemp("ranks") / "store"
            for rank in range(2):
                ours, theirs = context.Pipe()
                process = context.Process(target=_serve, args=(rank, store, self._device, theirs))
                process.start()
                self._workers.append((process, ours))
        waiting = [pipe for _, pipe in self._workers]
        for pipe in waiting:
            pipe.send((check, *arguments))
        try:
            while waiting:
                ready = multiprocessing.connection.wait(waiting, _PATIENCE)
                assert ready, "a rank hangs"
                failure = ready[0].recv()
                assert failure is None, failure
                waiting.remove(ready[0])
        except BaseException:
            self.close()  # the other rank may be waiting in a collective
            raise

    def close(self):
        for process, _ in self._workers:
            process.kill()
            process.join()
        self._workers = []
