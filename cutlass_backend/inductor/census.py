"""Lists the GEMMs of each compiled graph. The list is part of the graph, so Inductor's caches keep it too."""

import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from math import prod
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor import compat, gemms, notes, precision, tokens
from cutlass_backend.inductor.fusion.matmul import GEMMS
from cutlass_backend.inductor.fusion.op import raced_mm
from cutlass_backend.inductor.fusion.recipe import Recipe
from cutlass_backend.runtime.operands import torch_dtype
from cutlass_backend.spec import Call, DType, GemmSpec, SpecialType, WeightType

_ATTRIBUTE = "cutlass_backend_census"
_HALVES = (torch.float16, torch.bfloat16)
_METADATA = torch.int16  # of torch's own 2:4 weights
_SHORT_NAMES = {torch_dtype(tag): str(tag) for tag in (*DType, WeightType.FP8, SpecialType.E5M2)}
_SHORT_NAMES[torch.float64] = "fp64"


class Gemm(NamedTuple):
    layer: str  # the module that it came from, if there is one
    op: str
    shape: str  # M x N x K, and then any batches
    a: str
    b: str
    out: str
    winner: str
    winner_us: float | None  # None if there was no race
    runner_up: str | None
    runner_up_us: float | None
    declined: str | None  # why none of our kernels took part


class Census(NamedTuple):
    gemms: Sequence[Gemm]
    has_half_inputs: bool
    failure: str | None = None


_lock = threading.Lock()
_collecting: dict[object, dict[int, Census | None]] = {}  # for each report that is under way
_watching = ExitStack()  # graphs' calls are wrapped only while there is one, since that costs host time


@contextmanager
def of_running_graphs() -> Iterator[dict[int, Census | None]]:
    """Collects that of each graph that any thread runs meanwhile, or None for one that was compiled without us."""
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


def attach(init: Callable[..., None], compiled: object, args: Any, kwargs: dict[str, Any]) -> None:
    init(*args, **kwargs)
    if tokens.is_selected():
        try:
            census = take(kwargs["gm"] if "gm" in kwargs else args[2])
        except Exception as error:  # a compile must not fail over a report that may never be asked for
            census = Census([], False, repr(error))
        setattr(compiled, _ATTRIBUTE, census)


def take(module: GraphModule) -> Census:
    """Of a graph that has been lowered."""
    nodes = [node for each in module.modules() if isinstance(each, GraphModule) for node in each.graph.nodes]
    inputs = _tensors([node for node in nodes if node.op == "placeholder"])
    found = [_describe(node) for node in nodes if notes.KEY in node.meta or node.target in (*GEMMS, raced_mm)]
    return Census(found, any(x.dtype in _HALVES for x in inputs))


def _describe(node: Any) -> Gemm:
    note = node.meta.get(notes.KEY) or notes.Note()
    (winner, winner_us), (runner_up, runner_up_us) = [*(note.rows or {"aten": None}).items(), (None, None)][:2]
    what = _raced(node) if node.target is raced_mm else _left_alone(node, str(winner))
    return Gemm(_layer(node), *what, str(winner), winner_us, runner_up, runner_up_us, note.declined)


def _raced(node: Any) -> tuple[str, str, str, str, str]:
    recipe = Recipe.loads(node.args[1])
    spec, (a, *_) = recipe.spec, _tensors(node.args[0])
    n = sum(x.shape[-1] for x in node.meta["val"][: len(spec.parts) or 1])
    *batch, m = a.shape[:-1] if spec.batched else [prod(a.shape[:-1])]
    functions = dict.fromkeys(x.function for x in recipe.tail.nodes() if isinstance(x, Call))
    op = "gated " * spec.gated + f"{len(spec.parts)} x " * bool(spec.parts) + ("bmm" if spec.batched else "mm")
    op += f" + {', '.join(functions)}" * bool(functions)
    return op, _joined([m, n, a.shape[-1], *batch]), _type_of(a), _weight_type(spec, a), str(spec.out_dtype)


def _weight_type(spec: GemmSpec, a: torch.Tensor) -> str:
    eight_bits = spec.operands and ("e5m2" if spec.e5m2 == "b" else spec.operands)
    return f"{spec.weights.dtype if spec.weights else eight_bits or _type_of(a)}{' 2:4' * spec.sparse}"


def _left_alone(node: Any, winner: str) -> tuple[str, str, str, str, str]:
    """Ops whose operands we cannot read as a product are given by the sizes of their first two matrices of values."""
    packet = getattr(node.target, "overloadpacket", node.target)
    op, operands = getattr(packet, "__name__", str(packet)), _tensors(node.all_input_nodes)
    out = next(iter(_tensors([node])), operands[0])
    a, b, *_ = [x for x in operands if x.dim() > 1 and x.dtype is not _METADATA] * 2 or operands * 2
    shape = f"{_joined(a.shape)}, {_joined(b.shape)}"
    with suppress(UnsupportedError):
        a, b = gemms.factors(node)
        shape = _joined([*out.shape[-2:], a.shape[-1], *out.shape[:-2]])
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
