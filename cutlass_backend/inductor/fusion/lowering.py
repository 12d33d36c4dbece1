"""The race that `raced_mm` is lowered to."""

from itertools import accumulate, pairwise
from typing import Any

from torch._inductor import config
from torch._inductor.lowering import add_needs_realized_inputs, register_lowering, slice_, view
from torch._inductor.select_algorithm import autotune_select_algorithm

from cutlass_backend.inductor import compat, notes, tokens
from cutlass_backend.inductor.choices import enter
from cutlass_backend.inductor.compressed.product import Origin
from cutlass_backend.inductor.fusion import placement, plain, rivals
from cutlass_backend.inductor.fusion.op import raced_mm
from cutlass_backend.inductor.fusion.recipe import Recipe
from cutlass_backend.inductor.site import Site
from cutlass_backend.runtime import fallback


def install() -> None:
    register_lowering(raced_mm, type_promotion_kind=None)(_lower)
    add_needs_realized_inputs(raced_mm)


def _lower(operands: list[Any], text: str, _was_column_major: bool) -> list[Any]:
    recipe = Recipe.loads(text)
    site = placement.site_of(recipe, *operands)
    results = _race(site, recipe)
    if recipe.parts and len(results) == 1:
        edges = accumulate(site.spec.widths(site.problem.n), initial=0)
        results = [slice_(results[0], 1, start, end) for start, end in pairwise(edges)]
    return [view(x, [*operands[0].get_size()[:-1], x.get_size()[-1]]) for x in results]


def _race(site: Site, recipe: Recipe) -> list[Any]:
    origin = recipe.origin
    with_aten = origin is not Origin.PACKED and tokens.aten_competes()  # a packed weight is never made dense by choice
    if origin is Origin.SEMI_STRUCTURED:
        with_aten &= fallback.has_sparse_kernel(site.device)
    choices: list[Any]
    choices, is_final = enter(site, with_aten)
    if is_final and choices:
        notes.entered(choices)
        selected = choices[0].output_node()
    elif is_final:
        with config.patch({tokens.KEY: "ATEN"}):
            selected = rivals.choices(site, recipe, compete=True)[0].output_node()
    else:
        if site.max_m is None:
            choices = [*_triton_choices(site, origin), *choices, *plain.choices(site, recipe)]
        choices = [*rivals.choices(site, recipe, with_aten), *choices]
        # Inductor could put the choice off until it can weigh fusions, but by then a winner must be a single call.
        selected = autotune_select_algorithm(
            _name(recipe), choices, site.inputs, site.layout, return_multi_template=False
        )
        selected = selected[0] if isinstance(selected, tuple) else selected  # torch 2.14 returns the choice too
    return selected if isinstance(selected, list) else [selected]


def _triton_choices(site: Site, origin: Origin) -> list[Any]:
    if not compat.apply(compat.TRITON_CHOICES):
        return []
    from cutlass_backend.inductor.fusion import templates

    return templates.choices(site, origin)


def _name(recipe: Recipe) -> str:
    if recipe.origin is Origin.DENSE:
        return "fused_mm"
    return "sparse_mm" if recipe.head.sparse else "mixed_mm" if recipe.head.weights else "scaled_mm"
