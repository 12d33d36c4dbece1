"""Which kernels support a problem, and the few configs of theirs that are worth building and timing."""

from contextlib import suppress
from functools import lru_cache
from itertools import islice, takewhile

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.kernels.config import Config
from cutlass_backend.kernels.kernel import CONFIG_TYPES, op_name
from cutlass_backend.spec import Arch, Family, GemmSpec, Gpu, Problem

_SHORTLIST = 8  # times the number wanted; only lean kernels have so many configs that they need one
_MODEL_DISAGREEMENT = 1.5  # how far the estimates for two designs may differ where they were not fitted together


def supporting(family: Family, spec: GemmSpec, problem: Problem, arch: Arch) -> list[type[Config]]:
    """The family's kernels that can run the problem. If none can, raises the first one's UnsupportedError."""
    kinds = [kind for kind in CONFIG_TYPES if kind.FAMILY is family and arch in kind.ARCHS and kind.accepts(spec)]
    if not kinds:
        raise UnsupportedError(f"there are no {family} {op_name(spec)} kernels for {arch}")

    def checked(kind: type[Config]) -> type[Config]:
        kind.check_spec(spec, arch)
        kind.check_problem(spec, problem)
        return kind

    supported = []
    for kind in kinds:
        with suppress(UnsupportedError):  # kept in a variable, its traceback would keep our callers' tensors alive
            supported.append(checked(kind))
    return supported or [checked(kinds[0])]


@lru_cache(maxsize=1024)
def best_configs(
    family: Family, spec: GemmSpec, problem: Problem, gpu: Gpu, count: int, batch_invariant: bool = False
) -> tuple[Config, ...]:
    """Configs that the cost models like and that differ from each other, most promising first."""
    kinds = supporting(family, spec, problem, gpu.arch)
    configs = (x for kind in kinds for x in kind.search_space(spec, problem, gpu))
    estimates = {x: x.estimate_us(spec, problem, gpu) for x in configs if x.is_batch_invariant or not batch_invariant}
    ranked = sorted(estimates, key=estimates.__getitem__)
    buildable = (config for config in ranked if not config.why_unsupported(spec))
    scores = {x: estimates[x] for x in islice(buildable, _SHORTLIST * count if family is Family.LEAN else None)}

    chosen: list[Config] = []
    while scores and len(chosen) < count:
        chosen.append(best := min(scores, key=scores.__getitem__))
        del scores[best]
        for config in scores:
            if type(config) is type(best):
                scores[config] *= config.similarity_penalty(spec, best)

    def design(config: Config) -> object:
        """The cost models cannot be trusted to choose between these."""
        return config.has_separate_norm(spec), None if gpu.arch is Arch.SM90 else type(config)

    if len(chosen) > 1:  # a design that was left out comes last if it might win
        present, limit = set(map(design, chosen)), estimates[ranked[0]] * _MODEL_DISAGREEMENT
        close = takewhile(lambda config: estimates[config] <= limit, ranked)
        chosen[-1] = next((x for x in close if design(x) not in present and not x.why_unsupported(spec)), chosen[-1])
    return tuple(chosen)
