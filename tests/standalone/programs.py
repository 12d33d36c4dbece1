"""Runs standalone programs, and reads what they save."""

import json
import re
import subprocess

import torch

from cutlass_backend.runtime.operands import torch_dtype
from cutlass_backend.runtime.reference import dense_weight, evaluate


def run(program, *options, **variables):
    """From the root directory, with no other variables. Gives the exit status and the JSON report."""
    command = [program, "--json", *options]
    child = subprocess.run(command, env=variables, cwd="/", capture_output=True, text=True, timeout=300, check=False)
    return child.returncode, json.loads(child.stdout)


def manifest_of(folder):
    return json.loads((folder / "manifest.json").read_text())


def load(folder, role):
    values = torch.frombuffer(bytearray((folder / f"{role.name}.bin").read_bytes()), dtype=torch_dtype(role.element))
    down, across = role.strides
    return values.view(role.shape[::-1]).t() if down < across else values.view(role.shape)


def raw(x):
    return x.cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes()


def exact(spec, a, b, *rest, weight_dtype=torch.float64):
    sides, inputs = rest[: spec.side_operands], rest[spec.side_operands :]
    b = dense_weight(spec, a.shape[1], b, *sides, dtype=torch.float64).to(weight_dtype)
    return evaluate(spec.epilogue, a.double() @ b.double(), inputs)


def dynamic_section(binary):
    """The libraries that it needs, and its run path."""
    text = subprocess.check_output(["readelf", "--dynamic", binary], text=True)
    run_path = re.search(r"\(R(?:UN)?PATH\) .*?: \[(.*)\]", text)
    return re.findall(r"\(NEEDED\) .*\[(.*)\]", text), run_path[1].split(":") if run_path else []
