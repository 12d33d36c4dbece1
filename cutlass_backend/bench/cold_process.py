"""The programs whose first calls `bench` times, each in a new process.

A constructor does what is not timed, and nothing of ours. `run` then goes through every step without a pause, so
builds in the background get no more time than in a user's program. Like such a program, this one leaves Inductor and
most of our package to be imported by the calls that it times.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from cutlass_backend.bench import recipes
from cutlass_backend.bench.costs import Cost, metering
from cutlass_backend.bench.recipes import DEVICE, OURS, PROMPT_TOKENS
from cutlass_backend.bench.report import DENSE, library
from cutlass_backend.errors import MismatchError
from cutlass_backend.runtime.device import our_launches
from cutlass_backend.runtime.operands import torch_dtype
from cutlass_backend.spec import DType, Problem

CONVERSION = "conversion"
LATER_PROMPTS = (4000, 3, 700, 12, 250, 40, 1500)  # the longest is first, when the least has been built
_CACHE_LENGTH, _DECODE_STEPS = 4096, 8
SMALL_LLAMA = {
    "num_hidden_layers": 4,
    "hidden_size": 1024,
    "intermediate_size": 2816,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "vocab_size": 32000,
}
TRAINING_BATCH = 4, 512  # sequences and tokens
_GRADIENT_ERROR = 0.1  # allowed between a compiled step and an eager one, both in bf16


class Step(NamedTuple):
    name: str
    work: Callable[[], object]
    is_prompt: bool = False  # a later prompt, which is timed against its own repeat


class Waits(NamedTuple):
    steps: dict[str, Cost]
    prompts: dict[str, tuple[Cost, Cost]]  # the first call, and a repeat
    launches: int  # of our kernels, in a repeat of the last step; 0 if the program does not look for them


class Program(ABC):
    needs_our_kernels = False

    @abstractmethod
    def steps(self) -> Iterator[Step]: ...

    def check(self) -> None:  # noqa: B027
        """Raises MismatchError if a result is wrong."""

    def run(self) -> Waits:
        def finish(step: Step) -> None:
            step.work()
            torch.cuda.synchronize()

        steps, prompts = {}, {}
        with metering() as measure:
            for step in self.steps():
                cost = measure(work := partial(finish, step))
                if step.is_prompt:
                    prompts[step.name] = cost, measure(work)
                else:
                    steps[step.name] = cost
        launches = len(our_launches(work)[1]) if self.needs_our_kernels else 0
        self.check()
        return Waits(steps, prompts, launches)


class OneGemm(Program):
    def __init__(self, backend: str, problem: Problem, dtype: DType, is_symbolic: bool = False) -> None:
        self._backend, self._is_symbolic = backend, is_symbolic
        a, weight = (torch.randn(x, problem.k, dtype=torch_dtype(dtype), device=DEVICE) for x in problem[:2])
        self._operands = a, weight.t()
        self._expected = a @ weight.t()  # also keeps cuBLAS's start-up out of the measurement
        torch.cuda.synchronize()

    def steps(self) -> Iterator[Step]:
        yield Step("compile", self._call)

    def _call(self) -> None:
        compiled = torch.compile(lambda a, b: a @ b, backend=self._backend)
        if self._is_symbolic:
            torch._dynamo.maybe_mark_dynamic(self._operands[0], 0)
        self._found = compiled(*self._operands)

    def check(self) -> None:
        _check_near("the product", self._found, self._expected, 0.01)


class _Converted(Program):
    def __init__(self, backend: str, model: str, weights: str) -> None:
        self._backend, self._model = backend, recipes.load(model)
        self._weights = weights if backend == OURS else DENSE
        self.needs_our_kernels = backend == OURS
        torch.cuda.synchronize()

    def _conversion(self) -> list[Step]:
        return [Step(CONVERSION, partial(recipes.convert_, self._model, self._weights))] * (self._weights != DENSE)


class Generate(_Converted):
    def __init__(self, backend: str, model: str, weights: str, batches: Sequence[int]) -> None:
        super().__init__(backend, model, weights)
        self._batches = batches

    def steps(self) -> Iterator[Step]:
        yield from self._conversion()
        for index, batch in enumerate(self._batches):
            server = recipes.Server(self._model, self._backend, batch, _CACHE_LENGTH)
            name = f"then at batch {batch}" if index else f"first generate, at batch {batch}"
            yield Step(name, partial(server.generate, _DECODE_STEPS))
            for length in () if index else LATER_PROMPTS:
                server.use_prompt_of(length)
                yield Step(str(length), partial(server.generate, 1), is_prompt=True)


class EagerForward(_Converted):
    def steps(self) -> Iterator[Step]:
        yield from self._conversion()
        yield Step(f"first forward, of {PROMPT_TOKENS} tokens", partial(self._forward, PROMPT_TOKENS))
        for length in LATER_PROMPTS:
            yield Step(str(length), partial(self._forward, length), is_prompt=True)

    @torch.no_grad()
    def _forward(self, length: int) -> None:
        self._model(torch.randint(self._model.config.get_text_config().vocab_size, (1, length), device=DEVICE))


class Training(Program):
    def __init__(self, backend: str) -> None:
        self._backend, self.needs_our_kernels = backend, backend == OURS
        self._model = recipes.random_model(library("transformers").LlamaConfig(**SMALL_LLAMA), DEVICE).train()
        self._tokens = torch.randint(SMALL_LLAMA["vocab_size"], TRAINING_BATCH, device=DEVICE)
        self._compiled: Any = None
        torch.cuda.synchronize()

    def steps(self) -> Iterator[Step]:
        yield Step("first forward and backward", self._compiled_step)

    def _compiled_step(self) -> None:
        if self._compiled is None:
            self._compiled = torch.compile(self._model, backend=self._backend)
        self._step(self._compiled)

    def _step(self, model: Any) -> None:
        self._model.zero_grad()
        model(self._tokens, labels=self._tokens, use_cache=False).loss.backward()

    def _gradient(self) -> torch.Tensor:
        return torch.cat([x.grad.flatten() for x in self._model.parameters()])

    def check(self) -> None:
        found = self._gradient()
        self._step(self._model)
        _check_near("the gradient", found, self._gradient(), _GRADIENT_ERROR)


def _check_near(what: str, found: torch.Tensor, eager: torch.Tensor, allowed: float) -> None:
    if not (error := float((found.float() - eager.float()).norm() / eager.float().norm())) <= allowed:
        raise MismatchError(f"{what} differs from eager's by {error:.1e} of its norm")
