"""Jobs of several ranks, processes or threads. Each runs as `python -m tests.gpu.jobs NAME`, and checks itself."""

import copy
import os
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from torch import distributed, nn
from torch._dynamo.utils import counters
from torch.utils.data import DataLoader

import cutlass_backend
from cutlass_backend.runtime.device import our_launches
from tests.gpu.checks import ALONE, ours_alone, randn
from tests.gpu.random_layers import assert_is_linear, check_call, compressed, exact_weight

READY = "ready"
DDP_WIDTH = 768  # each weight fills a bucket
_WIDTH = 256


class Model(nn.Sequential):
    def forward(self, x):
        """Under DDP, Dynamo starts to trace only at a frame that is not torch's own."""
        return super().forward(x)


def train_beside_eager(model, observe, steps=3):
    """For three layers of `DDP_WIDTH`, in a process group. `observe(work)` gives its result and our launches."""
    device = next(model.parameters()).device
    # Small buckets make Dynamo cut the graph into pieces, and call the backend on each.
    eager, ours = (nn.parallel.DistributedDataParallel(x, bucket_cap_mb=1) for x in [copy.deepcopy(model), model])
    compiled = torch.compile(ours, backend="cutlass", options=ALONE)
    optimiser = torch.optim.SGD([*eager.parameters(), *ours.parameters()], lr=0.01)
    torch.manual_seed(1 + distributed.get_rank())
    counters.clear()
    for step in range(steps):
        x, target = torch.randn(2, 64, DDP_WIDTH, dtype=torch.bfloat16, device=device)
        watch = observe if step else lambda work: (work(), None)  # the first step tunes
        out, forward = watch(lambda: compiled(x))  # noqa: B023
        _, backward = watch(lambda: out.backward(target))  # noqa: B023
        expected = eager(x)
        expected.backward(target)
        assert not step or (len(forward), len(backward)) == (3, 5)
        gradients = [
            (mine.grad, theirs.grad) for mine, theirs in zip(ours.parameters(), eager.parameters(), strict=True)
        ]
        for mine, theirs in [(out, expected), *gradients]:
            assert (mine.double() - theirs.double()).norm() < 0.03 * theirs.double().norm()
        optimiser.step()
        optimiser.zero_grad()
    assert counters["aot_autograd"]["total"] > 1


def ranks():
    """Under torchrun. NCCL needs a GPU for each rank, so ranks that share one use gloo."""
    gpus = torch.cuda.device_count()
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
    distributed.init_process_group("nccl" if gpus >= int(os.environ["WORLD_SIZE"]) else "gloo")
    first, second, third = (nn.Linear(DDP_WIDTH, DDP_WIDTH) for _ in range(3))
    train_beside_eager(Model(first, nn.Tanh(), second, nn.Tanh(), third).cuda().bfloat16(), our_launches)
    distributed.destroy_process_group()


def _layer(op, n=_WIDTH):
    return compressed(nn.Linear(512, n, dtype=torch.bfloat16, device="cuda"), op)


def _eagerly(layer, x):
    return partial(cutlass_backend.linear, x, layer.weight, layer.bias)


def layers():
    """Says when it is about to build and tune, so that it can be killed in the middle of that."""
    x, models = randn(48, 512), [_layer(op) for op in ("dense", "int4", "sparse")]
    print(READY, flush=True)
    for layer in models:
        check_call(_eagerly(layer, x), x, exact_weight(layer), layer.bias)


def threads():
    """Each tunes a size of its own, while the others tune or run."""
    models = [_layer(op, _WIDTH + 8 * index) for index, op in enumerate(["dense", "int4", "sparse", "dense", "dense"])]
    x, start = randn(48, 512), threading.Barrier(len(models))
    calls = [_eagerly(layer, x) for layer in models[:3]]
    calls += [partial(ours_alone(layer, dynamic=False), x) for layer in models[3:]]
    torch.cuda.synchronize()

    def on_its_own_stream(call):
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            start.wait(60)
            outs = [call()]
            start.wait(240)  # torch refuses to run a compiled function while any thread traces another
            outs += [call() for _ in range(19)]
        stream.synchronize()
        return outs

    def all_at_once():
        with ThreadPoolExecutor(len(calls)) as pool:
            return list(pool.map(on_its_own_stream, calls))

    while_tuning = all_at_once()
    afterwards, ours = our_launches(all_at_once)
    assert len(ours) == 20 * len(calls)
    for layer, first, second in zip(models, while_tuning, afterwards, strict=True):
        assert_is_linear(first[0], x, exact_weight(layer), layer.bias)
        assert all(torch.equal(out, first[0]) for out in first + second)


def forks():
    """A DataLoader's workers are forked, and end, while another thread builds and validates, and between two builds."""

    def load():
        loader = DataLoader(range(8), batch_size=None, num_workers=2, multiprocessing_context="fork", timeout=60)
        assert list(loader) == list(range(8))

    # The first call of any torch function registers C++ destructors, under a glibc lock that a fork can inherit held.
    # So make a worker's calls here first, and keep tensors out of its work.
    torch.set_num_threads(torch.get_num_threads())
    torch.manual_seed(0)
    torch.Generator()

    x, first, second = randn(48, 512), _layer("dense"), _layer("int4")
    with ThreadPoolExecutor(1) as pool:
        tuning = pool.submit(_eagerly(first, x))
        load()
        while not tuning.done():
            load()
        tuning.result()
    for layer in (first, second):
        load()
        check_call(_eagerly(layer, x), x, exact_weight(layer), layer.bias)


if __name__ == "__main__":
    warnings.simplefilter("error", cutlass_backend.CutlassBackendWarning)
    {job.__name__: job for job in (ranks, layers, threads, forks)}[sys.argv[1]]()
