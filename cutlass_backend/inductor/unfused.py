"""The autotune choices that run a GEMM alone, and leave its epilogue or its prologue to Inductor.

ATen's choices take the steps that Inductor would have taken without us. In `plugin_unfused`, our kernel runs the GEMM.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch._inductor import config, ir, virtualized
from torch._inductor.codegen.subgraph import SubgraphChoiceCaller, inline_subgraph_to_ir_nodes
from torch._inductor.lowering import make_pointwise, register_lowering
from torch._inductor.pattern_matcher import fwd_only
from torch._inductor.virtualized import V

from cutlass_backend import log, ops
from cutlass_backend.autotune import jobs
from cutlass_backend.autotune.tuner import Tuner
from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor import backend_list, cpp_wrapper
from cutlass_backend.inductor.choices import BaseChoice, KernelChoice, LoweredGemm, in_memory
from cutlass_backend.inductor.fused_op import FusedSpec, Pattern, compressed_op_name
from cutlass_backend.jit.cache import digest
from cutlass_backend.kernels import Kernel, Plan, registry
from cutlass_backend.runtime import fallback
from cutlass_backend.runtime.device import gpu_of
from cutlass_backend.runtime.dispatch import Dispatcher
from cutlass_backend.runtime.evaluation import TORCH_FUNCTIONS, dense_weight, evaluate, normalize
from cutlass_backend.runtime.operands import torch_dtype
from cutlass_backend.spec import (
    Accumulator,
    Broadcast,
    DType,
    Epilogue,
    Family,
    GemmSpec,
    Gpu,
    Problem,
    SpecialType,
    Store,
    WeightType,
)
from cutlass_backend.spec.epilogue import ROUNDINGS, rounded, substitute
from cutlass_backend.spec.gemm import Kind
from cutlass_backend.spec.tensors import n_of, parts_of, prologue_operands_in
from cutlass_backend.weights import activations

Tensor = torch.Tensor
_INT8PACK_MAX_M = 64  # `_weight_int8pack_mm` uses no tensor cores, so it cannot win beyond this
_LAUNCH_US = 0.5  # the least that one more kernel adds
_PROLOGUE_US = 1.0  # the same for a reduction, which reads its input before it writes
_L2_OVER_DRAM = 2  # a bound on the ratio of their bandwidths
_MODEL_ERROR = 1.02  # between two kernels that differ mostly in their epilogues
Multiply = Callable[..., Tensor]  # computes the GEMM alone, from its operands


class UnfusedChoice(BaseChoice):
    """The GEMM, then its epilogue, as torch ops. It is compiled alone to be timed, and lowered in place if it wins."""

    def __init__(
        self, name: str, lowered: LoweredGemm, fused: FusedSpec, multiply: Multiply, is_fallback: bool = False
    ) -> None:
        super().__init__(name, lowered)
        self.is_fallback = is_fallback
        self._fused, self._multiply = fused, multiply

    def hash_key(self) -> str:
        return f"{self.name}-{self.is_fallback}-{digest(self._fused.dumps())}"

    def info_dict(self) -> dict[str, Any]:
        return {"backend": "subgraph", "kernel_name": self.name}

    def lower_bound(self) -> tuple[Callable[..., object], float] | None:
        """ATen's GEMMs alone. Any other kind of weight is first made dense, by code that Inductor would fuse."""
        if self._fused.pattern is not Pattern.DENSE or self.runs_our_kernels:
            return None
        fused, count = self._fused, len(self.input_nodes)
        epilogue_us = _epilogue_us(fused, self.lowered.problem, gpu_of(self.lowered.device)) / _L2_OVER_DRAM
        rest_us = epilogue_us + _PROLOGUE_US * bool(fused.prologue)
        return lambda *inputs, out: list(_products(fused, self._multiply, *inputs[:count])), rest_us

    def to_callable(self) -> Callable[..., None]:
        @cache  # compiled at the first run, so that a failure only drops this choice
        def subgraph() -> SubgraphChoiceCaller:
            graph = self.trace()
            return SubgraphChoiceCaller(self.name, self.input_nodes, self.layout, "", lambda *_: graph)

        def run(*inputs: Any, out: Tensor) -> None:
            # The compiled code assumes aligned inputs, whose values do not matter. It allocates its own stores.
            aligned: list[Any] = [x.as_strided(x.shape, x.stride(), 0) for x in inputs[: len(self.input_nodes)]]
            # In a backward graph, that code would overwrite its inputs, taking them for donated buffers.
            was_backward, V.graph.is_backward = V.graph.is_backward, False
            try:
                with cpp_wrapper.python_wrapper():
                    subgraph().benchmark_collective(*aligned, out=out)
            finally:
                V.graph.is_backward = was_backward

        return run

    def output_node(self) -> Any:
        spec = self.lowered.spec
        log.info(f"{self.lowered.problem} is left to Inductor, as {self.name}")
        if self.is_fallback and spec.sparse and not spec.semi_structured:
            log.warn_once("none of our kernels finished autotuning, so some 2:4 weights are decompressed at every call")
        return inline(self.trace(), [ir.TensorBox(node) for node in self.input_nodes], self.name)

    def trace(self) -> torch.fx.GraphModule:
        with V.fake_mode:
            inputs = [ir.ir_node_to_tensor(node) for node in self.input_nodes]
            return fwd_only(torch.func.functionalize(self._compute), inputs)

    def _compute(self, a: Tensor, *after_a: Tensor) -> list[Tensor]:
        """The results of `fused_gemm`, from separate ops."""
        operands, sums = _after_prologue(self._fused, a, after_a)
        return self._multiply_and_finish(*operands) + sums

    def _multiply_and_finish(self, *operands: Tensor) -> list[Tensor]:
        return _unfused(self._fused.without_prologue, self._multiply, *operands)


def inline(module: torch.fx.GraphModule, inputs: list[Any], name: str) -> list[Any]:
    """Lowers a traced function in place, and returns its results."""
    # Inductor writes a graph's outputs to memory, so these must not look like any.
    output: Any = module.graph.output_node()
    results, output.args = output.args[0], ((),)
    with config.patch(backend_list.without_ours({})):  # our kernels have lost already
        inline_subgraph_to_ir_nodes(module, inputs, name)
    return [V.graph.env[node] for node in results]


def aten_choices(lowered: LoweredGemm, fused: FusedSpec, compete: bool) -> list[UnfusedChoice]:
    """The choices that use none of our kernels. The first is also the fallback, and only that unless `compete`."""
    if fused.is_bias and _is_addmm(fused):
        gemm = fused.gemm.replace(epilogue=fused.epilogue)
        fused = FusedSpec(fused.pattern, gemm, parts=fused.parts, prologue=fused.prologue)
    gemms = _aten_gemms(lowered, fused.pattern, fused.without_prologue.gemm, compete)
    return [UnfusedChoice(name, lowered, fused, multiply, is_fallback=not compete) for name, multiply in gemms.items()]


def _after_prologue(fused: FusedSpec, a: Tensor, after_a: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """Runs any prologue as torch ops. Returns the operands of `fused.without_prologue`, and any sum."""
    if not fused.prologue:
        return [a, *after_a], []
    rows, total = normalize(fused.spec, a, prologue_operands_in(fused.spec, after_a), functions=_FUNCTIONS)
    return _with_rows(fused, after_a, *_quantized(fused, rows)), [] if total is None else [total]


def _quantized(fused: FusedSpec, rows: Tensor) -> tuple[Tensor, Tensor | None]:
    codes = fused.without_prologue.gemm.operands
    return activations.quantize(rows, torch_dtype(codes)) if codes else (rows, None)


def _with_rows(fused: FusedSpec, after_a: Sequence[Tensor], rows: Tensor, scales: Tensor | None) -> list[Tensor]:
    return [rows, *fused.operands_without_prologue(after_a, scales)]


def _products(
    fused: FusedSpec, multiply: Multiply, a: Tensor, *after_a: Tensor
) -> Iterator[tuple[list[Tensor], Sequence[Tensor]]]:
    """For each horizontally fused part, the result of each of its GEMMs, and the inputs of the epilogue after them."""
    if fused.gemm.gated:
        yield [multiply(a, *after_a)], []
        return
    count = len(fused.gemm.epilogue.inputs)
    of_rows = after_a[fused.spec.weight_operands :][: fused.spec.row_operands]
    if fused.gemm.gathered and fused.pattern is Pattern.DENSE:  # ATen needs a copy, which both weights share
        a, of_rows = a[of_rows[-1]], of_rows[:-1]
    for part in parts_of(fused.spec, after_a, sum(fused.parts)):
        products = [multiply(a, *x, *of_rows, *part.inputs[i * count :][:count]) for i, x in enumerate(part.weights)]
        yield products, part.inputs[fused.gemm_inputs :]


def _epilogue_us(fused: FusedSpec, problem: Problem, gpu: Gpu) -> float:
    """The time of the epilogue as a kernel of its own, at DRAM's peak rate. It is zero if there is no such kernel."""
    if fused.epilogue_dtype is None or fused.is_bias or fused.epilogue == Accumulator():
        return 0
    read = [fused.gemm.out_dtype] * (1 + fused.spec.gated)
    read += [x.dtype for x in fused.epilogue.inputs if x.broadcast is Broadcast.FULL]
    moved = sum(x.bytes for x in (*read, fused.dtype, *(store.dtype for store in fused.epilogue.stores)))
    matrices = 1 if fused.gemm.grouped else problem.batches
    return _LAUNCH_US + moved * problem.m * problem.n * matrices / gpu.peak_bytes_per_us


def _unfused(fused: FusedSpec, multiply: Multiply, *operands: Tensor) -> list[Tensor]:
    """Computes the results of a `fused_gemm` that has no prologue, with separate ops."""
    results, epilogue = [], fused.rounded_epilogue
    outputs = [(epilogue, fused.dtype), *((store, store.dtype) for store in epilogue.stores)]
    for products, inputs in _products(fused, multiply, *operands):
        results += [_evaluate(node, dtype, products, inputs) for node, dtype in outputs]
    # Inductor may overwrite either of two results that are equal, as `y` and `y * 1` are.
    return [x.clone() if any(x is y for y in results[:place]) else x for place, x in enumerate(results)]


def _evaluate(
    node: Epilogue, dtype: DType | SpecialType, products: Sequence[Tensor], inputs: Sequence[Tensor]
) -> Tensor:
    node = substitute(node, lambda x: x.operand if isinstance(x, Store) else x)
    for index, product in enumerate(products):
        if product.dtype == torch_dtype(dtype) and node in (Accumulator(index), rounded(Accumulator(index), dtype)):
            return product
    return evaluate(node, [product.float() for product in products], inputs, _FUNCTIONS).to(torch_dtype(dtype))


def kernel_tuners(fused: FusedSpec, problem: Problem, gpu: Gpu) -> dict[Problem, Tuner]:
    """The tuners of `plugin_unfused`, by problem. There are none where it could not win."""
    if fused.spec.quantizes_activations:  # everything else stays fused, and is tuned as it would be with no prologue
        return {problem: Tuner(jobs.Job(jobs.Way.STATIC, fused.without_prologue.spec, (problem,)), gpu)}
    if fused.prologue:  # its unfused form is among our kernels, with a separate norm that is faster than Inductor's
        return {}
    has_epilogue = fused.epilogue_dtype is not None and not fused.is_bias
    if fused.gemm.has_offsets or not (has_epilogue or fused.parts):
        return {}
    problems = [problem._replace(n=n) for n in fused.spec.widths(problem.n)]
    try:
        if not _may_win(fused, problem, problems, gpu):
            return {}
        tuners = {each: Tuner(jobs.Job(jobs.Way.UNFUSED, fused.gemm, (each,)), gpu) for each in problems}
        return tuners if all(tuner.to_build for tuner in tuners.values()) else {}
    except UnsupportedError:
        return {}


def _may_win(fused: FusedSpec, whole: Problem, pieces: Sequence[Problem], gpu: Gpu) -> bool:
    """Whether the cost model has our separate GEMMs and their epilogue about as fast as our fused kernel."""

    def best_us(spec: GemmSpec, problem: Problem) -> float:
        return registry.estimate_us(registry.candidates(spec, problem, gpu, family=Family.LEAN)[0], problem, gpu)

    gemms_us = sum(best_us(fused.gemm, piece) for piece in pieces) * (1 + fused.spec.gated)
    return gemms_us + _epilogue_us(fused, whole, gpu) < _MODEL_ERROR * best_us(fused.spec, whole)


def plugin_choices(lowered: LoweredGemm, fused: FusedSpec) -> list[UnfusedChoice]:
    tuners = kernel_tuners(fused, lowered.problem, gpu_of(lowered.device))
    for tuner in tuners.values():
        jobs.record(tuner.job)
    kind = _SeparatePrologueChoice if fused.prologue else _PluginUnfusedChoice
    return [kind(lowered, fused, tuners)] if tuners else []


class _PluginUnfusedChoice(UnfusedChoice):
    runs_our_kernels = True

    def __init__(self, lowered: LoweredGemm, fused: FusedSpec, tuners: dict[Problem, Tuner]) -> None:
        super().__init__("plugin_unfused", lowered, fused, self._run_gemm)
        self._tuners = tuners
        (self._fallback,) = _aten_gemms(lowered, fused.pattern, fused.without_prologue.gemm, compete=False).values()

    @cached_property
    def _winners(self) -> dict[int, Kernel | None]:
        """The best kernel for each N. These are validated and autotuned separately, and the result is recorded."""
        return {x.n: tuner.tune(self.lowered.device).outcomes[x.m].kernel for x, tuner in self._tuners.items()}

    def prepare(self) -> None:
        if None in self._winners.values():
            self._multiply = self._fallback

    def trace(self) -> torch.fx.GraphModule:
        self.prepare()  # before tensors turn fake
        return super().trace()

    def to_callable(self) -> Any:
        run = super().to_callable()

        def checked(*inputs: Any, out: torch.Tensor) -> None:
            if None in self._winners.values():
                raise UnsupportedError("none of its kernels finished autotuning")
            run(*inputs, out=out)

        return checked

    def _run_gemm(self, *operands: torch.Tensor) -> torch.Tensor:
        is_alone = len(self._winners) == 1  # only then can N be symbolic
        kernel = next(iter(self._winners.values())) if is_alone else self._winners[operands[1].shape[-1]]
        assert kernel
        result: torch.Tensor = _kernel_mm(list(operands), json.dumps(kernel.to_json()))
        return result


class _SeparatePrologueChoice(_PluginUnfusedChoice):
    """Inductor's kernel for a prologue that quantises, and then one of ours for all the rest."""

    def lower_bound(self) -> tuple[Callable[..., object], float] | None:
        """Our kernel alone."""
        (kernel,) = self._winners.values()
        if not kernel:
            return None
        fused, dispatcher, first = self._fused, Dispatcher(Plan.single(kernel)), list[tuple[Tensor, Tensor | None]]()

        def run(a: Tensor, *after_a: Tensor, out: Tensor) -> None:
            first[:] = first or [_quantized(fused, a)]  # which is not timed
            dispatcher(*_with_rows(fused, after_a, *first[0]), out=out)

        return run, _PROLOGUE_US

    def _multiply_and_finish(self, *operands: Tensor) -> list[Tensor]:
        has_failed = None in self._winners.values()
        return super()._multiply_and_finish(*operands) if has_failed else [self._run_gemm(*operands)]


def _aten_gemms(lowered: LoweredGemm, pattern: Pattern, spec: GemmSpec, compete: bool) -> dict[str, Multiply]:
    """The functions that compute the GEMM alone, by their choices' names. Unless `compete`, there is only one."""
    if pattern is Pattern.DENSE:
        plain = _block_scaled_mm if spec.block_scaled else _8bit_mm if spec.operands else _dense_mm
        return {"aten_unfused": partial(_grouped_mm if spec.has_offsets else plain, spec)}
    if spec.operands or spec.has_offsets or spec.gated:
        return {compressed_op_name(spec): lambda *operands: ops.gemm(list(operands), ops.dumps(spec))}
    if spec.semi_structured:
        return {"sparse_semi_structured_mm": partial(fallback.sparse_mm, spec)}
    if spec.sparse:
        return {"decompress_mm": partial(_made_dense, _mm, spec)}
    if pattern is Pattern.INT8PACK:
        return {"weight_int8pack_mm": _int8pack_mm}
    is_after = pattern is Pattern.SCALED_AFTER
    prefix, scaled = ("cast", _scaled_after) if is_after else ("dequantize", _made_dense)
    functions: dict[str, Multiply] = {f"{prefix}_mm": partial(scaled, _mm, spec)}
    if compete and pattern is not Pattern.PACKED and lowered.max_m is None:
        if lowered.problem.m == 1 and config.coordinate_descent_tuning:
            functions[f"{prefix}_reduction"] = partial(scaled, _reduction, spec)
        if is_after and _fits_int8pack(lowered):
            functions["weight_int8pack_mm"] = _int8pack_mm
    return functions


def _is_addmm(fused: FusedSpec) -> bool:
    """Whether a GEMM whose epilogue only adds a bias can be written as addmm."""
    gemm = fused.gemm
    is_mm = fused.pattern is Pattern.DENSE and gemm.epilogue == Accumulator() and gemm.kind is Kind.PLAIN
    return is_mm and not gemm.operands and fused.epilogue.inputs[0].dtype is gemm.dtype is gemm.out_dtype


def _dense_mm(spec: GemmSpec, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    if spec.epilogue == Accumulator():
        mm = torch.bmm if spec.batched else torch.mm
        return mm(a, b) if spec.out_dtype is spec.dtype else mm(a, b, out_dtype=torch_dtype(spec.out_dtype))
    addmm = fallback.as_addmm(spec.epilogue)
    assert addmm, "a dense GEMM op is an mm or an addmm"
    return addmm(a, b, bias)


def _8bit_mm(spec: GemmSpec, a: Tensor, b: Tensor, *inputs: Tensor) -> Tensor:
    if spec.operands is WeightType.INT8:
        return torch._int_mm(a, b)
    bias = inputs[2] if len(inputs) > 2 else None
    return torch._scaled_mm(a, b, inputs[0], inputs[1], bias, None, torch_dtype(spec.dtype), spec.fast_accumulation)


def _block_scaled_mm(
    spec: GemmSpec, a: Tensor, b: Tensor, b_scales: Tensor, a_scales: Tensor, bias: Tensor | None = None
) -> Tensor:
    return torch._scaled_mm(a, b, a_scales, b_scales, bias, None, torch_dtype(spec.dtype))


def _grouped_mm(spec: GemmSpec, a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    return torch._grouped_mm(a, b, offsets, out_dtype=torch_dtype(spec.out_dtype))


def _fits_int8pack(lowered: LoweredGemm) -> bool:
    """Inductor has a pattern that turns `F.linear(x, w.to(x.dtype)) * scales` into `_weight_int8pack_mm`."""
    weights = lowered.spec.weights
    is_scaled_int8 = weights is not None and weights.dtype is WeightType.INT8 and weights.scale_dtype is not None
    return is_scaled_int8 and lowered.spec.b_is_k_major and lowered.problem.m <= _INT8PACK_MAX_M


def _made_dense(multiply: Multiply, spec: GemmSpec, a: Tensor, b: Tensor, *inputs: Tensor) -> Tensor:
    extras, bias = inputs[: spec.b.extra_tensors], inputs[spec.b.extra_tensors :]
    exact = dense_weight(spec, a.shape[1], b, *extras, dtype=torch.float32 if spec.weights else a.dtype)
    return multiply(a, _cast(spec, exact, a.dtype), *bias)


def _scaled_after(multiply: Multiply, spec: GemmSpec, a: Tensor, b: Tensor, *inputs: Tensor) -> Tensor:
    if not spec.b.extra_tensors:
        return multiply(a, _cast(spec, b, a.dtype), *inputs)
    scales, *bias = inputs
    return _finish(multiply(a, _cast(spec, b, a.dtype)) * scales, a.dtype, *bias)


def _cast(spec: GemmSpec, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Casts a weight in its own memory order. Inductor writes row-major results, and would otherwise transpose it."""
    return weight.t().to(dtype).t() if spec.b_is_k_major else weight.to(dtype)


def _int8pack_mm(a: Tensor, b: Tensor, scales: Tensor, *bias: Tensor) -> Tensor:
    return _finish(torch._weight_int8pack_mm(a, b.t(), scales[0].contiguous()), a.dtype, *bias)


def _mm(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.addmm(bias, a, b) if bias is not None and bias.dtype == a.dtype else _finish(a @ b, a.dtype, bias)


def _reduction(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """Inductor's form of a GEMM with M = 1. It fuses with the cast, and coordinate descent tunes it."""
    return _finish((a.float().unsqueeze(2) * b.float().unsqueeze(0)).sum(1), a.dtype, bias)


def _finish(product: Tensor, dtype: torch.dtype, bias: Tensor | None = None) -> Tensor:
    return (product if bias is None else product + bias).to(dtype)


def _define_op(name: str, arguments: str, fake: Callable[..., Tensor], lower: Callable[..., Any]) -> Any:
    """Defines an op that exists only to be traced into an unfused choice, and then lowered."""
    torch.library.define(f"cutlass_backend::{name}", f"({arguments}) -> Tensor")
    op = getattr(torch.ops.cutlass_backend, name).default
    torch.library.register_fake(op, fake)
    register_lowering(op, type_promotion_kind=None)(lower)
    return op


def _fake_kernel_mm(operands: list[torch.Tensor], kernel: str) -> torch.Tensor:
    (a, b, *_), spec = operands, Kernel.from_json(json.loads(kernel)).spec
    return a.new_empty((*a.shape[:-1], n_of(spec, b.shape[-1])), dtype=torch_dtype(spec.out_dtype))


def _lower_kernel_mm(operands: list[Any], text: str) -> Any:
    (a, b, *_), kernel = operands, Kernel.from_json(json.loads(text))
    size = [*a.get_size()[:-1], n_of(kernel.spec, b.get_size()[-1])]
    layout = ir.FixedLayout(a.get_device(), torch_dtype(kernel.spec.out_dtype), size)
    return KernelChoice(LoweredGemm.of([*map(in_memory, operands)], layout, kernel.spec), kernel).output_node()


def round_in_kernel(dtype: torch.dtype, x: Any) -> Any:
    """Rounds an fp32 value inside a generated kernel, where Inductor would drop an ordinary cast to 16 bits."""
    return virtualized.ops.to_dtype(virtualized.ops.to_dtype(x, dtype, use_compute_types=False), torch.float32)


def _lower_rounding(x: Any, dtype: torch.dtype) -> Any:
    return make_pointwise(partial(round_in_kernel, dtype))(x)


_kernel_mm = _define_op("kernel_mm", "Tensor[] operands, str kernel", _fake_kernel_mm, _lower_kernel_mm)
_round_to = _define_op("round_to", "Tensor x, ScalarType dtype", lambda x, dtype: torch.empty_like(x), _lower_rounding)
_FUNCTIONS = TORCH_FUNCTIONS | {name: partial(_round_to, dtype=torch_dtype(dtype)) for dtype, name in ROUNDINGS.items()}
