"""Adds to Inductor's patterns, and stops its own from hiding GEMMs that we can run."""

from collections.abc import Callable
from functools import cache, partial
from itertools import chain

from torch._inductor.fx_passes import post_grad
from torch._inductor.pattern_matcher import GraphPatternEntry, Match, PatternExpr
from torch.fx import Graph, GraphModule

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor import tokens, traced


def register(pattern: PatternExpr, check: Callable[[Match], bool], handler: Callable[..., None]) -> None:
    """In the first round after autograd, which follows the user's pre-pass and precedes Inductor's GEMM patterns."""
    entry = GraphPatternEntry(pattern=pattern, extra_check=lambda x: tokens.is_selected() and check(x), handler=handler)
    entry.register(post_grad.pass_patterns[0])


def register_pass(rewrite: Callable[[Graph], None], when: Callable[[], bool] = tokens.is_selected) -> None:
    """Before that round and before the passes registered so far.

    `post_grad_custom_pre_pass` comes too early: the graph still has the no-op views and copies that hide an epilogue.
    """
    apply = post_grad.pass_patterns[0].apply

    def rewrite_and_apply(graph: Graph | GraphModule) -> int:
        if when():
            rewrite(graph.graph if isinstance(graph, GraphModule) else graph)
        return apply(graph)

    vars(post_grad.pass_patterns[0]).update(apply=rewrite_and_apply)


@cache
def install() -> None:
    for entry in chain.from_iterable(chain.from_iterable(x.patterns.values() for x in post_grad.pass_patterns)):
        if entry.extra_check is post_grad.is_valid_mm_plus_mm:
            entry.extra_check = partial(_merges_mm_plus_mm, entry.extra_check)


def _merges_mm_plus_mm(is_valid: Callable[[Match], bool], match: Match) -> bool:
    """`a @ b + c @ d` is the input gradient of any two linears that share their input."""
    if not is_valid(match):
        return False
    if not tokens.is_selected():
        return True
    a, b, c, d = (match.kwargs[f"mat{index}"].meta["val"] for index in (1, 2, 3, 4))
    try:
        traced.check_mm(a, b)
        traced.check_mm(c, d)
    except UnsupportedError:
        return True
    return False
