"""Every hook into torch's private code, and the probe that each must pass before it is applied.

A torch release may move any of these names. That must cost one feature and one warning, and never a compile.
"""

import inspect
import pkgutil
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial, wraps
from types import FunctionType
from typing import Any

import wrapt

from cutlass_backend import log

_LEFT_TO_INDUCTOR = "compiles run as plain Inductor, without our GEMM kernels"
_SELECTOR = "torch._inductor.select_algorithm:AlgorithmSelectorCache"
_COMPILED_GRAPH = "torch._inductor.output_code:CompiledFxGraph"
RUN_GRAPH = f"{_COMPILED_GRAPH}.__call__"
_lock = threading.RLock()
_wrapped: set[tuple[str, str]] = set()


@dataclass(frozen=True)
class Hook:
    """Torch's names are written `module:attribute`, then in brackets the leading parameters that we rely on."""

    name: str
    module: str  # ours that holds the hook, here unless it names its package; importing it probes its imports
    wraps: Mapping[str, str] = field(default_factory=dict)  # torch's function, and its wrapper in our module
    uses: Sequence[str] = ()  # what we read or change as attributes, which no import would miss
    loss: str = _LEFT_TO_INDUCTOR  # what happens without it

    @property
    def is_essential(self) -> bool:
        return self.loss == _LEFT_TO_INDUCTOR


def _in(module: str, *attributes: str) -> list[str]:
    return [f"torch.{module}:{attribute}" for attribute in attributes]


ENTRY = Hook(
    "compile_fx",
    "entry",
    wraps={
        "torch._inductor.compile_fx:compile_fx"
        "(model_, example_inputs_, inner_compile, config_patches, decompositions)": "compile_fx"
    },
    uses=[
        *_in("_inductor.config", "max_autotune", "max_autotune_gemm", "max_autotune_gemm_backends"),
        *_in("_inductor.virtualized", "V.aot_compilation"),
    ],
)
OPTIONS = Hook(
    "modes and options",
    "backend",
    uses=["torch:_TorchCompileInductorWrapper(mode, options, dynamic)"],
    loss='backend="cutlass" does not check the types of its options',
)
RESET = Hook(
    "reset",
    "backend",
    uses=_in("_inductor.cudagraph_trees", "reset_cudagraph_trees"),
    loss='torch.compiler.reset does not free the CUDA graphs of backend="cutlass"',
)
LOWERING = Hook(
    "lowering",
    "selection",
    uses=[
        *_in("_inductor.config", "deterministic", "coordinate_descent_tuning"),
        *_in("_inductor.ir", "ExternKernelOut(layout, inputs)", "MutationOutput", "NoneLayout", "FlexibleLayout"),
        *_in("_inductor.codegen.wrapper", "PythonWrapperCodegen.codegen_allocation"),
        *_in("_inductor.sizevars", "SizeVarAllocator.optimization_hints", "SizeVarAllocator.simplify"),
    ],
)
AUTOTUNING = Hook(
    "autotuning",
    "selector",
    wraps={
        f"{_SELECTOR}.lookup(choices, op, inputs, benchmark)": "lookup",
        f"{_SELECTOR}.make_benchmark_fn(choices, input_nodes, layout, input_gen_fns)": "make_benchmark_fn",
    },
    uses=[
        f"{_SELECTOR}.get_inputs(choices, input_nodes, layout, input_gen_fns, hint_override)",
        f"{_SELECTOR}._is_extern",
        f"{_SELECTOR}.add_preprocessing_fn",
        *_in("_inductor.select_algorithm", "ExternKernelCaller.benchmark_collective", "BenchmarkTensors.unpack"),
        *_in("_inductor.autotune_process", "TritonBenchmarkRequest.make_run_fn"),
    ],
)
MATMUL_PRECISION = Hook(
    "matmul precision",
    "precision",
    wraps={"torch._C:_get_float32_matmul_precision": "legacy_matmul_precision"},
    loss="Inductor's autotuner may refuse to run once fp32_precision has been set",
)
CONVOLUTION_PRECISION = Hook(
    "convolution precision",
    "precision",
    uses=[
        *_in("_guards", "Guard(originating_source, create_fn)", "TracingContext.try_get"),
        *_in("_dynamo.source", "GlobalStateSource"),
        *_in("_dynamo.guards", "install_guard", "GuardBuilder.add_python_lambda_leaf_guard_to_root(code_parts)"),
    ],
    loss="fp32 convolutions stay with cuDNN",
)
GRAPH_CACHE = Hook(
    "graph caches",
    "graph_cache",
    wraps={
        f"{_COMPILED_GRAPH}.__init__": "mark_graph",
        "torch._inductor.codecache:FxGraphCache._save_graph"
        "(key, compiled_graph, example_inputs, local, remote_cache)": "save_graph",
        "torch._functorch._aot_autograd.autograd_cache:AOTAutogradCache.save(key, entry, remote)": "save_entry",
    },
    loss="no compile that selects us is served from Inductor's graph caches",
)
FUSION = Hook(
    "fusion",
    "fusion",
    uses=[
        *_in("_inductor.fx_passes.post_grad", "pass_patterns"),
        *_in("_inductor.config", "pattern_matcher", "emulate_precision_casts", "_micro_pipeline_tp", "conv_1x1_as_mm"),
        *_in("_inductor.codegen.subgraph", "SubgraphChoiceCaller(name, input_nodes, layout, description)"),
        *_in("_inductor.codegen.subgraph", "SubgraphChoiceCaller.benchmark_collective"),
        *_in("_inductor.graph", "GraphLowering.decide_layout_opt(gm, is_inference)"),
        *_in("_inductor.inductor_prims", "force_stride_order"),
        *_in("_inductor.ir", "ir_node_to_tensor", "ExternKernel.copy_input", "ExternKernel.realize_input"),
        *_in("_inductor.ir", "ExternKernel.require_contiguous", "ExternKernel.require_exact_strides"),
        *_in("_inductor.ir", "FallbackKernel.create", "FallbackKernel.codegen(wrapper)"),
        *_in("_inductor.lowering", "fallbacks"),
        *_in("_inductor.pattern_matcher", "Match.replace_by_example"),
    ],
    loss="epilogues are not fused into our kernels, and compressed layers run as they do eagerly",
)
TRITON_CHOICES = Hook(
    "Triton's fused GEMMs",
    "triton_choices",
    uses=[
        *_in("_inductor.choices", "InductorChoices.get_template_configs(kernel_inputs, templates, op_name)"),
        *_in("_inductor.kernel_inputs", "MMKernelInputs(input_nodes, scalars, out_dtype, mat1_idx, mat2_idx)"),
        *_in("_inductor.select_algorithm", "TritonTemplate(name, grid, source)"),
    ],
    loss="Triton's templates are not among the choices for fused or compressed GEMMs",
)
PADDING = Hook(
    "padding",
    "passes",
    wraps={"torch._inductor.fx_passes.pad_mm:should_pad(match, mat1, mat2, op)": "should_pad"},
    uses=[*_in("_inductor.fx_passes.pad_mm", "can_pad(mat1, mat2, op)"), *_in("_inductor.config", "force_shape_pad")],
    loss="GEMMs that Inductor pads are not fused",
)
DECOMPOSITIONS = Hook(
    "decompositions",
    "passes",
    uses=[
        *_in("_inductor.decomposition", "decompositions", "fast_random_decomps.cache_clear", "mm", "bmm"),
        *_in("_inductor.fx_passes.post_grad", "pass_patterns"),
    ],
    loss='under mode="max-autotune", GEMMs with M = 1 are left to Inductor',
)
MM_PLUS_MM = Hook(
    "mm_plus_mm",
    "passes",
    uses=_in("_inductor.fx_passes.post_grad", "pass_patterns", "is_valid_mm_plus_mm"),
    loss="sums of two GEMMs are left to Inductor",
)
REDUCTIONS = Hook(
    "persistent reductions",
    "activation_quant",
    wraps={"torch._inductor.choices:InductorChoices.should_use_persistent_reduction(features)": "is_persistent"},
    uses=[
        *_in("_inductor.codegen.simd_kernel_features", "SIMDKernelFeatures.scheduler_nodes"),
        *_in("_inductor.codegen.simd_kernel_features", "SIMDKernelFeatures.get_reduction_hint"),
        *_in("_inductor.config", "triton.persistent_reductions"),
        *_in("_inductor.runtime.hints", "ReductionHint.INNER"),
    ],
    loss="the kernel that quantises activations may read each token twice",
)
REPORT = Hook(
    "report",
    "gemm_report",
    wraps={f"{_COMPILED_GRAPH}.__init__(current_callable, graph, gm)": "attach_report"},
    uses=[RUN_GRAPH],
    loss="cutlass_backend.report does not work",
)
WARM = Hook(
    "warm",
    "lookahead",
    uses=[
        *_in("_C._dynamo.eval_frame", "_debug_get_cache_entry_list", "reset_code"),
        *_in("_dynamo.convert_frame", "input_codes.seen"),
    ],
    loss="cutlass_backend.warm prepares only eager calls",
)
DDP = Hook(
    "DDP",
    "entry",
    uses=_in("_guards", "TracingContext.try_get"),
    loss="every compile that selects us ends with a garbage collection",
)
PACKAGES = Hook(
    "AOTInductor",
    "aot_inductor",
    uses=[*_in("_inductor.fx_passes.post_grad", "pass_patterns"), *_in("_inductor.ir", "ir_node_to_tensor")],
    loss="AOTInductor packages of quantised or 2:4 layers keep our ops, and need this library to run",
)
_FSDP = "torch.distributed.fsdp._fully_shard"
FSDP = Hook(
    "FSDP2",
    "integrations.distributed",
    wraps={f"{_FSDP}._fsdp_param:FSDPParam.init_dtype_attrs(mp_policy)": "keep_part_dtypes"},
    uses=[
        f"{_FSDP}._fsdp_param:FSDPParam(param, module_info, mesh_info, post_forward_mesh_info, device, "
        "shard_placement_fn, mp_policy, offload_policy)",
        f"{_FSDP}._fsdp_param_group:FSDPParamGroup.lazy_init",
        f"{_FSDP}._fsdp_param_group:FSDPParamGroup._to_sharded",
    ],
    loss="fully_shard may refuse quantised and 2:4 layers, or round their scales under mixed precision",
)
BROADCAST = Hook(
    "DDP's first broadcast",
    "integrations.distributed",
    wraps={"torch.distributed.utils:_sync_params_and_buffers(process_group, module_states)": "broadcast_fp8_as_bytes"},
    loss="DDP over gloo refuses FP8 layers",
)
_TENSOR_PARALLEL = "torch.distributed.tensor.parallel"
TENSOR_PARALLEL = Hook(
    "tensor parallelism",
    "integrations.distributed",
    wraps={
        f"{_TENSOR_PARALLEL}:ColwiseParallel._partition_linear_fn(name, module, device_mesh)": "partition",
        f"{_TENSOR_PARALLEL}:RowwiseParallel._partition_linear_fn(name, module, device_mesh)": "partition",
        f"{_TENSOR_PARALLEL}.api:parallelize_module(module, device_mesh, parallelize_plan)": "check_plan",
    },
    loss="parallelize_module cannot shard quantised or 2:4 layers",
)
_STATE_DICT = "torch.distributed.checkpoint.state_dict"
STATE_DICT = Hook(
    "distributed state dicts",
    "integrations.distributed",
    wraps={
        f"{_STATE_DICT}:_iterate_valid_model_state(model)": "saved_state",
        f"{_STATE_DICT}:_get_fqns(model, name)": "saved_fqns",
        f"{_STATE_DICT}:_get_model_state_dict(model, info)": "get_state",
        f"{_STATE_DICT}:_load_model_state_dict(model, state_dict, info)": "load_state",
    },
    loss="set_model_state_dict cannot load quantised or 2:4 layers that are sharded, compiled or under DDP",
)
HOOKS = [value for value in list(globals().values()) if isinstance(value, Hook)]


def probe(hook: Hook) -> str | None:
    """Returns why a hook cannot be applied, or None if it can. This changes nothing in torch."""
    for name in [*hook.wraps, *hook.uses]:
        if fault := _probe_name(name):
            return fault
    try:
        _our_module(hook)
    except Exception as error:  # a name that moved can make an import fail in any way
        return f"{type(error).__name__}: {error}"
    return None


def apply(hook: Hook, *set_up: Callable[[], None]) -> bool:
    """Wraps torch's functions, once, and then calls `set_up`. If that cannot be done, warns once and gives False."""
    fault = probe(hook)
    if not fault:
        try:
            _wrap(hook)
            for step in set_up:
                step()
        except (AttributeError, ImportError, LookupError, TypeError) as error:
            fault = f"{type(error).__name__}: {error}"
    if fault:
        advice = ". `cutlass-backend doctor` lists them" * (hook in HOOKS)
        library = "torch" if hook in HOOKS else hook.name
        message = f"{hook.loss}, because a hook does not fit this {library} ({fault}){advice}"
        log.warn_once(message, topic=(__name__, fault))
    return not fault


@contextmanager
def wrapped(name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Wraps a method for the length of the block. Blocks must not overlap, unless they nest."""
    owner, attribute = _owner_of(name)
    original = vars(owner)[attribute]
    wrapt.wrap_function_wrapper(owner, attribute, wrapper)
    try:
        yield
    finally:
        setattr(owner, attribute, original)


def _wrap(hook: Hook) -> None:
    with _lock:
        for name, wrapper in hook.wraps.items():
            if (hook.name, name) not in _wrapped:
                _wrap_function(*_owner_of(name), getattr(_our_module(hook), wrapper))
                _wrapped.add((hook.name, name))


def _wrap_function(owner: Any, attribute: str, wrapper: Callable[..., Any]) -> None:
    """A plain method stays a plain function, since the bound methods that wrapt makes cannot be pickled or copied."""
    if not isinstance(owner, type) or type(original := inspect.getattr_static(owner, attribute)) is not FunctionType:
        wrapt.wrap_function_wrapper(owner, attribute, wrapper)
        return

    @wraps(original)
    def method(self: object, /, *args: Any, **kwargs: Any) -> Any:
        return wrapper(partial(original, self), self, args, kwargs)

    setattr(owner, attribute, method)


def _our_module(hook: Hook) -> Any:
    return pkgutil.resolve_name(f"{'cutlass_backend' if '.' in hook.module else __package__}.{hook.module}:")


def _owner_of(name: str) -> tuple[Any, str]:
    module, _, path = name.partition("(")[0].partition(":")
    owner, _, attribute = path.rpartition(".")
    return pkgutil.resolve_name(f"{module}:{owner}"), attribute


def _probe_name(name: str) -> str | None:
    path, _, listed = name.removesuffix(")").partition("(")
    dotted = path.replace(":", ".")
    try:
        found = pkgutil.resolve_name(path)
    except (AttributeError, ImportError):
        return f"{dotted} is missing"
    if listed and not _takes(found, listed.split(", ")):
        return f"{dotted} no longer takes ({listed})"
    return None


def _takes(function: Any, names: Sequence[str]) -> bool:
    try:
        parameters = [x for x in inspect.signature(function).parameters.values() if x.name != "self"]
    except (TypeError, ValueError):
        return False
    for name, parameter in zip(names, parameters, strict=False):
        if parameter.kind is parameter.VAR_POSITIONAL:  # another library's wrapper, which passes everything on
            return True
        if parameter.name != name:
            return False
    return len(parameters) >= len(names)
