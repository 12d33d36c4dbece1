"""Lists the GEMMs of each compiled graph, for `cutlass_backend.report`.

During a compile, each GEMM's node gets a note of its timings, or of why we declined it. The list that is made from
the notes is an attribute of the compiled graph, so Inductor's caches keep it too.
"""

import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from math import isfinite, prod
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch._inductor.ir import ChoiceCaller
from torch._inductor.virtualized import V
from torch.fx import GraphModule, Node

from cutlass_backend.inductor import backend_list, compat, precision
from cutlass_backend.inductor.fused_op import FusedSpec, fused_gemm
from cutlass_backend.inductor.matcher import GEMM_OPS, factors
from cutlass_backend.runtime.operands import torch_dtype
from cutlass_backend.spec import Call, DType, GemmSpec, SpecialType, WeightType

NOTE_KEY = "cutlass_backend"
_ATTRIBUTE = "cutlass_backend_report"
_HALF_DTYPES = (torch.float16, torch.bfloat16)
_METADATA = torch.int16  # of torch's own 2:4 weights
_SHORT_NAMES = {torch_dtype(tag): str(tag) for tag in (*DType, WeightType.FP8, SpecialType.E5M2)}
_SHORT_NAMES[torch.float64] = "fp64"
_lock = threading.Lock()
_watching = ExitStack()  # calls of graphs are wrapped only during a report, since that costs host time


@dataclass
class Note:
    times: dict[str, float | None] = field(default_factory=dict)  # the winner first, with microseconds if timed
    declined: str | None = None


# Inductor may defer autotuning until it schedules, when the GEMM's node is no longer the current one.
_waiting: WeakKeyDictionary[ChoiceCaller, Note] = WeakKeyDictionary()


def note_declined(node: Node, reason: object) -> None:
    """Keeps only the first reason, since later ones are about what was left of the op."""
    note = node.meta.setdefault(NOTE_KEY, Note())
    note.declined = note.declined or str(reason)


def note_choices(choices: Iterable[ChoiceCaller]) -> None:
    """Notes the choices for the node that is being lowered. The first is the winner, unless timings follow."""
    note = V.graph.current_node.meta.setdefault(NOTE_KEY, Note())
    _waiting.update(dict.fromkeys(choices := list(choices), note))
    note.times = {choice.name: None for choice in choices[:1]}


def note_timings(milliseconds: Mapping[ChoiceCaller, float]) -> None:
    ranked = sorted((x for x in milliseconds if isfinite(milliseconds[x])), key=milliseconds.__getitem__)
    if note := next(filter(None, map(_waiting.get, ranked)), None):
        note.times = {choice.name: 1000 * milliseconds[choice] for choice in ranked}


class GemmReport(NamedTuple):
    layer: str  # the module that it came from, if there is one
    op: str
    shape: str  # M x N x K, and then any batches or groups
    a: str
    b: str
    out: str
    winner: str
    winner_us: float | None  # None if nothing was timed
    runner_up: str | None
    runner_up_us: float | None
    declined: str | None  # why none of our kernels took part


class GraphReport(NamedTuple):
    gemms: Sequence[GemmReport]
    has_half_inputs: bool
    failure: str | None = None


_collecting: dict[object, dict[int, GraphReport | None]] = {}  # one entry for each report that is under way


@contextmanager
def collect_reports() -> Iterator[dict[int, GraphReport | None]]:
    """Collects the report of each graph that any thread runs meanwhile, or None if it was compiled without us."""
    with _lock:
        if not _collecting:
            _watching.enter_context(compat.wrapped(compat.RUN_GRAPH, _note_and_call))
        _collecting[key := object()] = {}
    try:
        yield _collecting[key]
    finally:
        with _lock:
            del _collecting[key]
            if not _collecting:
                _watching.close()


def _note_and_call(call: Callable[..., Any], graph: object, args: Any, kwargs: dict[str, Any]) -> Any:
    with _lock:
        for found in _collecting.values():
            found[id(graph)] = getattr(graph, _ATTRIBUTE, None)
    return call(*args, **kwargs)


def attach_report(init: Callable[..., None], compiled: object, args: Any, kwargs: dict[str, Any]) -> None:
    init(*args, **kwargs)
    if backend_list.is_selected():
        try:
            report = describe_graph(kwargs["gm"] if "gm" in kwargs else args[2])
        except Exception as error:  # a compile must not fail over a report that may never be asked for
            report = GraphReport([], False, repr(error))
        setattr(compiled, _ATTRIBUTE, report)


def describe_graph(module: GraphModule) -> GraphReport:
    """Describes each GEMM of a graph that has been lowered."""
    nodes = [node for each in module.modules() if isinstance(each, GraphModule) for node in each.graph.nodes]
    inputs = _tensors([node for node in nodes if node.op == "placeholder"])
    found = [_describe(node) for node in nodes if NOTE_KEY in node.meta or node.target in (*GEMM_OPS, fused_gemm)]
    return GraphReport(found, any(x.dtype in _HALF_DTYPES for x in inputs))


def _describe(node: Any) -> GemmReport:
    note = node.meta.get(NOTE_KEY) or Note()
    (winner, winner_us), (runner_up, runner_up_us) = [*(note.times or {"aten": None}).items(), (None, None)][:2]
    what = _describe_fused(node) if node.target is fused_gemm else _describe_other(node, str(winner))
    return GemmReport(_layer(node), *what, str(winner), winner_us, runner_up, runner_up_us, note.declined)


def _describe_fused(node: Any) -> tuple[str, str, str, str, str]:
    fused = FusedSpec.loads(node.args[1])
    spec, (a, b, *_) = fused.spec, _tensors(node.args[0])
    n = sum(x.shape[-1] for x in node.meta["val"][: len(spec.parts) or 1])
    rows = node.meta["val"][0].shape[:-1]
    *batch, m = [*b.shape[: spec.grouped], *rows] if spec.batched or spec.has_offsets else [prod(rows)]
    functions = dict.fromkeys(x.function for x in fused.epilogue.nodes() if isinstance(x, Call))
    op = "gated " * spec.gated + "gathered " * spec.gathered + f"{len(spec.parts)} x " * bool(spec.parts)
    op += "grouped_mm" if spec.has_offsets else "bmm" if spec.batched else "mm"
    op += f" + {', '.join(functions)}" * bool(functions)
    op = f"{', '.join(spec.prologue.steps)} + {op}" if spec.prologue else op
    a_type = str(spec.b.dtype) if spec.quantizes_activations else _type_of(a)
    return op, _joined([m, n, a.shape[-1], *batch]), a_type, _weight_type(spec, a), str(spec.out_dtype)


def _weight_type(spec: GemmSpec, a: torch.Tensor) -> str:
    eight_bits = spec.operands and ("e5m2" if spec.e5m2 == "b" else spec.operands)
    blocks = " 128x128" * spec.block_scaled
    return f"{spec.weights.dtype if spec.weights else eight_bits or _type_of(a)}{' 2:4' * spec.sparse}{blocks}"


def _describe_other(node: Any, winner: str) -> tuple[str, str, str, str, str]:
    """For any op but `fused_gemm`. If it has no plain `a` and `b`, the shape is that of its first two matrices."""
    packet = getattr(node.target, "overloadpacket", node.target)
    op, operands = getattr(packet, "__name__", str(packet)), _tensors(node.all_input_nodes)
    out = next(iter(_tensors([node])), operands[0])
    a, b, *_ = [x for x in operands if x.dim() > 1 and x.dtype is not _METADATA] * 2 or operands * 2
    shape = f"{_joined(a.shape)}, {_joined(b.shape)}"
    if matrices := factors(node):
        a, b = matrices
        shape = _joined([*out.shape[-2:], a.shape[-1], *(out.shape[:-2] or b.shape[:-2] or a.shape[:-2])])
    is_convolution = op == "convolution" and (winner == "aten" or op in winner)  # or Inductor has made it an mm
    allows_tf32 = precision.allows_tf32(is_convolution)
    return op, shape, _type_of(a, allows_tf32), _type_of(b, allows_tf32), _short_name(out.dtype)


def _type_of(operand: torch.Tensor, allows_tf32: bool = True) -> str:
    return "tf32" if operand.dtype == torch.float32 and allows_tf32 else _short_name(operand.dtype)


def _short_name(dtype: torch.dtype) -> str:
    return _SHORT_NAMES.get(dtype, str(dtype).removeprefix("torch."))


def _tensors(nodes: Sequence[Node]) -> list[torch.Tensor]:
    return [value for node in nodes if isinstance(value := node.meta.get("val"), torch.Tensor)]


def _joined(sizes: Sequence[Any]) -> str:
    return "x".join(str(size) if re.fullmatch(r"\w+", str(size)) else f"({size})" for size in sizes)


def _layer(node: Node) -> str:
    forward = node.meta.get("nn_module_stack")
    paths = [path for path, _ in (forward or node.meta.get("fwd_nn_module_stack") or {}).values()]
    name = re.sub(r"^[LG]\['\w+'\]|\._modules\['([^']+)'\]", lambda x: f".{x[1]}" * bool(x[1]), "".join(paths[-1:]))
    return name.lstrip(".") + " (backward)" * bool(name and not forward)
