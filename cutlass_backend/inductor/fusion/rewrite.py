"""The pass that replaces GEMMs, and what follows them, with `raced_mm`.

A dense GEMM that has nothing to fuse stays as it is, and the selector races it.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from functools import cache
from itertools import islice
from typing import Any

from torch._inductor import config
from torch._inductor.pattern_matcher import compute_mutation_region_ids
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from cutlass_backend import ops
from cutlass_backend.autotune.jobs import Job, Way
from cutlass_backend.autotune.tuner import Tuner
from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor import notes, patterns, site, traced
from cutlass_backend.inductor.compressed.product import SPARSE_GEMMS, Origin
from cutlass_backend.inductor.convolution import rewrite_convolutions
from cutlass_backend.inductor.fusion import halves, lowering, padding, parts, plain, tails
from cutlass_backend.inductor.fusion.matmul import GEMMS, Matmul, is_compressed, read
from cutlass_backend.inductor.fusion.op import raced_mm
from cutlass_backend.inductor.fusion.splice import Splice
from cutlass_backend.inductor.shared_tokens import share_quantisers
from cutlass_backend.runtime.device import gpu_of

_PARTNERS = 4  # that are tried for a gated GEMM


@cache
def install() -> None:
    lowering.install()
    patterns.register_pass(_rewrite)
    padding.install()


def _rewrite(graph: Graph) -> None:
    rewrite_convolutions(graph)
    share_quantisers(graph)
    compute_mutation_region_ids(graph)
    groups = _grouped(_calls(graph, GEMMS), _size_and_layout)
    siblings = {gemm: group for group in map(deque, groups) for gemm in group}
    for gemm in _calls(graph, GEMMS):
        if not gemm._erased:
            _fuse(gemm, siblings.get(gemm, deque()))
    for group in _grouped(_calls(graph, [*GEMMS, raced_mm]), lambda matmul: matmul.problem.m):
        _join(group)
    _start_builds(map(read, _calls(graph, [raced_mm])))


def _calls(graph: Graph, targets: Iterable[Any]) -> list[Node]:
    return sorted(node for target in targets for node in graph.find_nodes(op="call_function", target=target))


def _grouped(gemms: Iterable[Node], key: Callable[[Matmul], Hashable]) -> list[list[Node]]:
    """Those that also share their activations and their recipe. Nodes outlast other rewrites, and matmuls do not."""
    groups = defaultdict(list)
    for gemm in gemms:
        with suppress(UnsupportedError):
            if _may_fuse(matmul := read(gemm)):
                groups[matmul.activations, matmul.recipe, key(matmul)].append(gemm)
    return [group for group in groups.values() if len(group) > 1]


def _size_and_layout(matmul: Matmul) -> Hashable:
    return matmul.problem, matmul.was_column_major


def _may_fuse(matmul: Matmul) -> bool:
    """Kernels round only once. Asynchronous tensor parallelism looks for ATen's GEMMs after us."""
    is_claimed = config._micro_pipeline_tp and matmul.recipe.origin is Origin.DENSE
    return not (config.emulate_precision_casts or is_claimed)


def _fuse(gemm: Any, siblings: deque[Node]) -> None:
    try:
        matmul = read(gemm)
    except UnsupportedError as reason:
        _log_declined(gemm, reason)
        return
    splice = None
    if _may_fuse(matmul):
        partners = _partners(gemm, siblings)
        gated = (tails.longest([matmul, read(partner)]) for partner in partners)
        splice = next(filter(None, gated), None) or tails.longest([matmul])
    if not splice and matmul.recipe.origin is not Origin.DENSE:
        try:
            splice = Splice.alone(matmul)
        except UnsupportedError as reason:
            _log_declined(gemm, reason)
    if splice:
        matmul = read(splice.apply())
    if _may_fuse(matmul) and (pair := halves.of(matmul)) and (splice := tails.longest(pair)):
        splice.apply()


def _partners(gemm: Node, siblings: deque[Node]) -> list[Node]:
    """Earlier fusions may have changed which scales and biases are read as part of each."""
    while siblings and siblings[0]._erased:
        siblings.popleft()
    others = list(islice((x for x in siblings if x is not gemm and not x._erased), _PARTNERS))
    groups = _grouped([gemm, *others], _size_and_layout) if others else []
    return next((rest for first, *rest in groups if first is gemm), [])


def _join(gemms: list[Node]) -> None:
    """Each is read again whenever it is tried, since a join rewrites the graph around its neighbours."""
    pending = deque(gemms)
    while len(pending) > 1:
        matmuls: list[Matmul] = []
        while pending and len(matmuls) < parts.NEIGHBOURS:
            if not (gemm := pending.popleft())._erased and parts.can_join(matmul := read(gemm)):
                matmuls.append(matmul)
        if matmuls and (splice := parts.joined(matmuls)):
            splice.apply()
        pending.extendleft(matmul.gemm for matmul in reversed(matmuls[1:]))


def _start_builds(matmuls: Iterable[Matmul]) -> None:
    """Now, so that all the graph's builds overlap. Equal layers count once."""
    static = (matmul for matmul in matmuls if not has_free_symbols(matmul.extents[-2:-1]))
    for recipe, problem, device in dict.fromkeys((x.recipe, x.problem, traced.value(x.result).device) for x in static):
        gpu = gpu_of(device)
        tuner = Tuner(Job(Way.STATIC, recipe.spec, (problem,), is_deterministic=site.is_deterministic()), gpu)
        for each in [tuner, *(plain.candidates(recipe, problem, gpu).values() if tuner.needs_timing else ())]:
            each.start_builds()


def _log_declined(gemm: Any, reason: UnsupportedError) -> None:
    """The selector speaks for dense GEMMs."""
    if is_compressed(gemm) or gemm.target is ops.gemm:
        name = gemm.target.overloadpacket.__name__
        if gemm.target is ops.gemm:
            spec = ops.loads(gemm.args[1])
            name = "scaled_mm" if spec.operands else "sparse_mm" if spec.sparse else "quantised mixed_mm"
        elif gemm.target not in SPARSE_GEMMS:
            name = f"quantised {name}"
        traced.log_declined(name, [traced.value(node) for node in gemm.all_input_nodes], reason)
        notes.declined(gemm, f"as a compressed GEMM, {reason}")
