"""Runs standalone programs, and reads what they save."""

import json
import re
import subprocess

import torch

from cutlass_backend.runtime.operands import size_of, torch_dtype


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
    *batches, rows, cols = size_of(role)
    return values.view(*batches, cols, rows).mT if down < across else values.view(*batches, rows, cols)


def raw(x):
    return x.cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes()


def dynamic_section(binary):
    """The libraries that it needs, and its run path."""
    text = subprocess.check_output(["readelf", "--dynamic", binary], text=True)
    run_path = re.search(r"\(R(?:UN)?PATH\) .*?: \[(.*)\]", text)
    return re.findall(r"\(NEEDED\) .*\[(.*)\]", text), run_path[1].split(":") if run_path else []
