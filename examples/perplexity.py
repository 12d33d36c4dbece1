"""A language model's perplexity on a text, before and after `quantize_`. Needs transformers."""

import argparse
import copy
import math
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

import cutlass_backend


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("model", help="a name on the Hugging Face hub, or a local folder")
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", help="where to run")
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16"], help="of the dense model")
    parser.add_argument("--window", type=int, default=512, help="tokens in each window")
    parser.add_argument("--windows", type=int, default=16, help="the most windows to score, from the start")
    parser.add_argument("--group-sizes", type=int, nargs="+", default=[128], help="for int4")
    parser.add_argument("--activations", action="store_true", help="quantise them too, which leaves out int4")
    parser.add_argument("--skip", nargs="+", default=[], metavar="LAYER", help="layers to leave dense, such as lm_head")
    arguments = parser.parse_args()
    if arguments.window < 2 or arguments.windows < 1:
        parser.error("--window must be at least 2, and --windows at least 1")
    return arguments


def read_windows(arguments: argparse.Namespace) -> torch.Tensor:
    try:
        text = arguments.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise SystemExit(f"cannot read {arguments.text} as UTF-8: {error}") from None
    tokens = AutoTokenizer.from_pretrained(arguments.model)(text, verbose=False).input_ids
    count = min(arguments.windows, len(tokens) // arguments.window)
    if not count:
        raise SystemExit(f"{arguments.text} has {len(tokens)} tokens, fewer than a --window of {arguments.window}")
    return torch.tensor(tokens[: count * arguments.window], device=arguments.device).view(count, 1, -1)


def use_linear_layers(model: torch.nn.Module) -> None:
    """GPT-2's layers are linear in all but their class and the order of their weight's axes."""
    for name, layer in list(model.named_modules()):
        if isinstance(layer, Conv1D):
            linear = torch.nn.Linear(*layer.weight.shape, device="meta")
            linear.weight, linear.bias = torch.nn.Parameter(layer.weight.T.contiguous()), layer.bias
            model.set_submodule(name, linear)


@torch.inference_mode()
def perplexity(model: torch.nn.Module, windows: torch.Tensor) -> float:
    losses = [model(window, labels=window, use_cache=False).loss.item() for window in windows]
    return math.exp(sum(losses) / len(losses))


def main() -> None:
    arguments = parse_arguments()
    windows = read_windows(arguments)
    dense = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=arguments.dtype).to(arguments.device)
    use_linear_layers(dense)
    print(f"{len(windows)} windows of {arguments.window} tokens on {arguments.device}")
    print(f"{arguments.dtype:10} {perplexity(dense, windows):8.2f}", flush=True)
    int4 = [] if arguments.activations else [("int4", size) for size in arguments.group_sizes]
    for weights, group_size in [("int8", None), ("fp8", None), *int4]:
        activations = weights if arguments.activations else None
        model, label = copy.deepcopy(dense), f"{weights} g{group_size}" if group_size else weights
        try:
            report = cutlass_backend.quantize_(
                model, weights, group_size, activations, filter_fn=lambda _, name: name not in arguments.skip
            )
        except cutlass_backend.CutlassBackendError as error:
            raise SystemExit(f"{label}: {error}") from None
        print(f"{label:10} {perplexity(model, windows):8.2f}  {report}", flush=True)


if __name__ == "__main__":
    main()
