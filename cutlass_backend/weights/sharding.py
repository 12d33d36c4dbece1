"""Shards converted layers, and keeps a layer's tensor parallelism and FSDP when its weight is replaced."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import nn
from torch.distributed._composable_state import _module_state_mapping
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam, ParamModuleInfo
from torch.distributed.tensor import DTensor, Placement, Shard, distribute_tensor

from cutlass_backend.errors import WeightError
from cutlass_backend.weights import experts, tensor_parallel
from cutlass_backend.weights.layer import PackedLinear
from cutlass_backend.weights.packed import PackedWeight
from cutlass_backend.weights.stacked import StackedLinear


class _Parallelism(NamedTuple):
    mesh: DeviceMesh
    dim: int


def shard_(layer: nn.Module, mesh: DeviceMesh, dim: int, source_rank: int | None = None) -> None:
    """Leaves each rank its share of the layer's whole weight, cut along N (0) or K (1). Raises WeightError."""
    refuse_experts(layer)
    if not isinstance(layer, PackedLinear):
        dense = layer.get_parameter("weight")
        shards = distribute_tensor(dense.detach(), mesh, [Shard(dim)], src_data_rank=source_rank)
        layer.weight = nn.Parameter(shards, dense.requires_grad)
        return
    parts, layer._shard = tensor_parallel.distribute(layer._packing, layer._parts(), mesh, dim, source_rank)
    for name, part in parts.items():
        layer.register_parameter(f"weight_{name}", nn.Parameter(part, requires_grad=False))


def refuse_experts(layer: nn.Module) -> None:
    if isinstance(layer, StackedLinear):
        raise WeightError(
            "tensor and expert parallelism cannot shard quantised experts; leave them out with filter_fn, "
            "or spread the model with a device_map or FSDP2"
        )


def check(layer: nn.Module, weight: PackedWeight) -> None:
    if parallelism := _parallelism(layer):
        tensor_parallel.check(weight.packing, weight.parts, *parallelism)


def is_managed(layer: nn.Module) -> bool:
    return bool(_fsdp_parameters(layer))


@contextmanager
def resharding(layers: Sequence[nn.Module]) -> Iterator[None]:
    """Shards the whole weight that the block gives these layers, as their old one was."""
    parallelisms = [_parallelism(layer) for layer in layers]
    roots = [layer for layer in layers if isinstance(layer, FSDPModule)]
    managed = _fsdp_parameters(layers[0])
    for group, _ in managed[:1]:
        group._to_sharded()
    yield
    for layer, parallelism in zip(layers, parallelisms, strict=True):
        vars(layer).pop("_shard", None)
        if parallelism:
            shard_(layer, *parallelism)
    for layer in roots:
        if not isinstance(layer, FSDPModule):  # `fully_shard` had derived its class from the packed one
            layer.__class__ = type(f"FSDP{type(layer).__name__}", (FSDPModule, type(layer)), {})
    if managed:
        _hand_to_fsdp(layers, managed[0][0], [parameter for _, parameter in managed])


def _weight_names(layer: nn.Module) -> list[str]:
    if experts.is_experts(layer):
        return list(experts.projections(layer))
    return [f"weight_{name}" for name in layer._part_names] if isinstance(layer, PackedLinear) else ["weight"]


def _fsdp_parameters(layer: nn.Module) -> list[tuple[Any, Any]]:
    """FSDP's record of each parameter of the weight, with its group. Any module above the layer may own that."""
    found, names = [], _weight_names(layer)
    for state in {reference() for reference in list(_module_state_mapping.values())}:
        # Later releases of torch have several groups for each module.
        groups = getattr(state, "_fsdp_param_groups", None) or [getattr(state, "_fsdp_param_group", None)]
        for group in filter(None, groups):
            near = [x for x in group.fsdp_params if x._module_info.module is layer or x._module_info.shared_modules]
            found += [(group, x) for x in near if _holders(x).get(layer) in names]
    return found


def _holders(parameter: Any) -> dict[nn.Module, str]:
    info = parameter._module_info
    return {info.module: info.param_name, **dict(zip(info.shared_modules, info.shared_param_names, strict=True))}


def _parallelism(layer: nn.Module) -> _Parallelism | None:
    """How tensor parallelism cuts the weight, if it does. Raises WeightError for any other placement."""
    if managed := _fsdp_parameters(layer):
        _, parameter = managed[0]
        if not parameter.is_dtensor:
            return None
        spec = getattr(parameter, "_tp_spec", None) or parameter._unsharded_dtensor_spec  # its name in later releases
    elif not isinstance(spec := getattr(layer, _weight_names(layer)[0]), DTensor):
        return None
    if isinstance(layer, PackedLinear) and layer._shard:
        return _Parallelism(spec.device_mesh, layer._shard[0])
    placements: tuple[Placement, ...] = spec.placements
    if len(placements) == 1 and type(placements[0]) is Shard:
        return _Parallelism(spec.device_mesh, placements[0].dim % 2)
    raise WeightError(
        f"its weight is a DTensor with placements {placements}, and only column- or row-wise shards can be converted; "
        "leave it out with filter_fn"
    )


def _hand_to_fsdp(layers: Sequence[nn.Module], group: Any, old: Sequence[Any]) -> None:
    """Puts the layers' new parameters in the place of the old ones in FSDP's group."""
    first, *others = layers
    like, new = old[0], []
    for name in _weight_names(first):
        info = ParamModuleInfo(first, name, list(others), [name] * len(others))
        policies = like.mp_policy, group.offload_policy
        parameter = first.get_parameter(name)
        new.append(
            FSDPParam(parameter, info, like.mesh_info, like.post_forward_mesh_info, like.device, None, *policies)
        )
        new[-1]._param_fqn = like._param_fqn and like._param_fqn.removesuffix(like._module_info.param_name) + name
    for parameter in old:
        # An embedding that is tied to a converted head keeps the dense weight.
        if remaining := {module: name for module, name in _holders(parameter).items() if module not in layers}:
            (module, name), *shared = remaining.items()
            parameter._module_info = ParamModuleInfo(module, name, [x for x, _ in shared], [x for _, x in shared])
        else:
            parameter._post_load_hook_handle.remove()
            group.fsdp_params.remove(parameter)
    group.fsdp_params += new
    if group._reset_sharded_params:  # the model has run, so FSDP will not finish the set-up by itself
        group.lazy_init()
