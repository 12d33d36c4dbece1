"""What users type is read forgivingly or refused in one line, and never reaches generated code as it is."""

import inspect
import json
import os
import re
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import replace
from enum import Enum
from functools import reduce
from io import StringIO
from operator import getitem
from unittest import mock

import numpy
import pytest
import torch
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from torch import nn

import cutlass_backend
from cutlass_backend import CutlassBackendError, Epilogue, GemmSpec, Kernel, LeanConfig, WeightFormat, settings
from cutlass_backend.cli.main import main
from cutlass_backend.errors import SettingError, SpecError
from cutlass_backend.kernels import Plan
from cutlass_backend.kernels.kernel import kernel_named, kernel_of
from cutlass_backend.runtime import single
from cutlass_backend.spec import Arch, Call, Constant, Input, Problem, Store
from cutlass_backend.spec.epilogue import MAX_DEPTH, MAX_NODES
from cutlass_backend.spec.shapes import parse_shape
from tests.ampere_kernels import AMPERE_KERNELS
from tests.kernels import FEATURE_KERNELS, KERNELS, MIXED_KERNELS, SPARSE_KERNELS
from tests.stock_sm80_kernels import STOCK_SM80_KERNELS
from tests.stock_sm90_kernels import STOCK_SM90_KERNELS

ACC, CONFIG, SPEC = Epilogue.acc(), LeanConfig(64, 64, 64, 4), GemmSpec("bf16")
DESIGNS = [KERNELS[0], MIXED_KERNELS[0], MIXED_KERNELS[11], SPARSE_KERNELS[0], AMPERE_KERNELS[0]]
DESIGNS += [STOCK_SM80_KERNELS[0], STOCK_SM90_KERNELS[0], *FEATURE_KERNELS]
MARK = "stray_text"
seeded = hypothesis_settings(max_examples=int(os.environ.get("EXAMPLES", 150)), derandomize=True, deadline=None)


def marked(value):
    """Equal to the value, but it prints as something else."""
    printers = dict.fromkeys(["__str__", "__repr__", "__format__"], lambda *_: MARK)
    return type("Marked", (type(value),), printers)(value)


WORDS = ["bf16", "fp32", "int8", "fp8", "int32", "bool", "row", "a", "add", "relu", "input", "store", "acc", "sm80"]
ODD = [10**400, -(10**400), "9" * 5000, "a\nb", "\0", "\ud800", f'"); {MARK}', range(10**30), torch.ones(2), object]
scalars = st.one_of(
    st.sampled_from(range(len(ODD))).map(lambda index: ODD[index]),
    st.sampled_from([*WORDS, 0, 1, 2, 16, 64, 128, 1.5]).flatmap(lambda x: st.sampled_from([x, marked(x)])),
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
)
values = scalars | st.lists(scalars, max_size=4).map(tuple)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from([*WORDS, 10**400, f"1); {MARK}\n"]),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from([*WORDS, "x\ny"]), inner, max_size=2),
    max_leaves=4,
)


def is_one_line(message):
    return len(str(message).splitlines()) == 1 and len(str(message)) < 1000


def refused_or_clean(make_kernel):
    try:
        kernel = make_kernel()
        code = [*cutlass_backend.render(kernel).values(), kernel.name, Plan.single(kernel).dumps()]
    except CutlassBackendError as error:
        assert is_one_line(error)
    else:
        assert re.fullmatch("[a-z0-9_]+", kernel.name)
        assert not any(MARK in text for text in code)


def run_command(*arguments):
    out, err = StringIO(), StringIO()
    with redirect_stdout(out), redirect_stderr(err), pytest.raises(SystemExit) as stop:
        main(arguments)
    return stop.value.code, out.getvalue(), err.getvalue()


@pytest.mark.parametrize(
    "text",
    ["16x384x512", "16X384X512", "16,384,512", " 16 x 384 x\t512\n", "16, 384, 512", "16×384\xa0×512"],  # noqa: RUF001
)
def test_shapes_in_any_usual_form(text):
    assert parse_shape(text) == Problem(16, 384, 512)


@pytest.mark.parametrize(
    ("cause", "texts"),
    [
        ("ambiguous", ["4,096x4096", "16,384x512", "16x4,096x4096", "4,096,4096", "16, 14,336", "1,024 x 8 x 8"]),
        ("three positive sizes", ["", "8x8", "8x8x8x", "8x8x8x8x8", "-8x8x8", "8x0x8", "8.192x8x8", "4kx8x8", "8 8 8"]),
        ("three positive sizes", ["0x10x8x8", "010x8x8", "1e3x8x8", "1_000x8x8", "8x8x4 096", "\u0668x8x8"]),
        ("extent above 2147479551", ["2147479552x8x8", "9" * 100_000 + "x8x8"]),
        ("operand of more than", ["1000000x1000000x8", "8192x8192x8192x8192"]),
    ],
)
def test_other_shapes_are_refused(cause, texts):
    for text in texts:
        with pytest.raises(SpecError, match=cause):
            parse_shape(text)


def test_the_python_api_takes_any_spelling(tmp_path):
    class Activation(str, Enum):
        SMOOTH = "GELU"

    for dtype in ("BF16", " bfloat16 ", "Torch.BFloat16", torch.bfloat16):
        assert GemmSpec(dtype, a_layout="Row ") == SPEC
    for arch in ("SM90", "sm_90", " 90A", "sm_90a", 90):
        assert cutlass_backend.candidates(SPEC, numpy.int64(8), 8, 8, arch=arch, family="Lean")[0].arch is Arch.SM90
    assert GemmSpec("bf16", operands=torch.float8_e4m3fn, e5m2="B") == GemmSpec("bf16", operands="fp8", e5m2="b")
    assert ACC.apply(" GELU") == ACC.apply(Activation.SMOOTH) == ACC.apply("gelu")

    layer, x = nn.Linear(128, 8), torch.randn(2, 128)
    cutlass_backend.quantize_(layer, " INT8", activations=torch.int8)
    shouted = torch.compile(
        lambda x: cutlass_backend.linear(x, layer.weight, layer.bias, "ReLU "), backend="eager", fullgraph=True
    )
    assert torch.equal(shouted(x), layer(x).relu())

    with mock.patch("cutlass_backend.standalone.folder.write") as write:
        cutlass_backend.repro(f" {KERNELS[0].name.upper()}\n", tmp_path, shape="16, 32, 64")
    assert (write.call_args[0][0].kernel, write.call_args[0][0].problem) == (KERNELS[0], Problem(16, 32, 64))


def test_the_command_takes_any_spelling():
    plain = run_command("render", "--op", "fp8", "--activations", "fp8", "--shape", "16x64x64", "--dtype", "fp16")
    assert plain[0] == 0
    options = {"--op": " FP8", "--activations": "E4M3 ", "--shape": "16, 64, 64", "--dtype": "Half", "--arch": "90A"}
    assert run_command("render", *(f"{name}={value}" for name, value in options.items())) == plain


def nested(step, count):
    return reduce(lambda x, _: step(x), range(count), ACC)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: nested(lambda x: x + x, 100), f"at most {MAX_NODES} nodes"),
        (lambda: nested(lambda x: -x, MAX_DEPTH), f"at most {MAX_DEPTH} steps"),
        (lambda: Epilogue.from_json(reduce(lambda x, _: ["neg", x], range(5000), "acc")), "steps deep"),
        (lambda: Plan.loads("[" * 100_000), "plan is malformed"),
        (lambda: Plan.loads('{"version": 1}'), "plan lacks 'ranges'"),
        (lambda: GemmSpec("bf16", epilogue=Epilogue()), "must start from"),
        (lambda: GemmSpec("bf16", parts=(1, 2**31)), "add up to at most"),
        (lambda: replace(STOCK_SM80_KERNELS[0].config, stages=10**9), "stages must be .* up to 1024"),
        (lambda: ACC * 10**5000, "not finite in fp32"),
        (lambda: cutlass_backend.candidates(SPEC, 8.0, 8, 8), "three whole numbers"),
        (lambda: cutlass_backend.candidates(SPEC, 2**20, 2**20, 8), "operand of more than"),
        (lambda: cutlass_backend.repro(KERNELS[0], "a\0b", shape=(8, 8, 8)), "is not a path"),
        (lambda: cutlass_backend.load_quantized(None), "None is not a path"),
        (lambda: cutlass_backend.linear([1.0], torch.ones(1, 1)), "must be tensors"),
    ],
)
def test_limits_and_wrong_types_are_named(make, cause):
    with pytest.raises(CutlassBackendError, match=cause):
        make()


def test_the_deepest_epilogue_renders_and_is_found_by_name():
    kernel = Kernel(GemmSpec("bf16", epilogue=nested(lambda x: x.apply("gelu_tanh"), MAX_DEPTH - 1)), CONFIG)
    assert cutlass_backend.render(kernel)["kernel.cu"].count("pointwise::gelu_tanh(") == MAX_DEPTH - 1
    assert kernel_named(kernel.name) == Kernel.from_json(kernel.to_json()) == kernel


def test_a_spec_and_a_name_give_the_kernel():
    for kernel in DESIGNS:
        assert kernel_of(kernel.spec, kernel.arch, kernel.name) == kernel
        assert kernel_of(GemmSpec("fp16", alignment=2), kernel.arch, kernel.name) is None


def test_a_store_may_lie_between_the_rows_of_an_operand_but_not_on_them(monkeypatch):
    monkeypatch.setattr(single, "gpu_of", lambda _: None)
    kernel = Kernel(GemmSpec("bf16", epilogue=ACC.store(0, "bf16")), CONFIG)
    memory, b = torch.empty(16, 32, dtype=torch.bfloat16), torch.empty(16, 16, dtype=torch.bfloat16)
    a = memory[:8, :16]
    for store in (memory[:8, 16:], memory[8:, :16]):
        assert single.prepare(kernel, [a, b, store])[0][2].data_ptr() == store.data_ptr()
    for store in (memory[:8, 8:24], memory[7:15, :16], memory.view(32, 16)[1:9]):
        with pytest.raises(SpecError, match="cannot share memory with a"):
            single.prepare(kernel, [a, b, store])


@pytest.mark.parametrize(
    "line", ["render --shape 4,096x4096", "bench --dtype fp64", "repro --out x --shape 9999999x9999999x8"]
)
def test_errors_come_before_torch_is_imported(line):
    command = [sys.executable, "-X", "importtime", "-m", "cutlass_backend", *line.split()]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    *imports, message = result.stderr.splitlines()
    assert result.returncode == 2
    assert message.startswith("cutlass-backend: Invalid value")
    assert not [each for each in imports if each.endswith(" torch") or not each.startswith("import time:")]


shapes = st.lists(st.sampled_from([1, 7, 8, 64, 4096, 2**24, 2**31 - 4097]).map(str), min_size=3, max_size=3)
OPTIONS = {
    "--op": ["dense", "int4", "INT8", "fp8", "sparse"],
    "--dtype": ["fp16", "bfloat16"],
    "--arch": ["sm_80", "90a"],
    "--family": ["lean", "stock"],
    "--activations": ["int8", "fp8"],
}


@seeded
@given(
    shapes.map("x".join) | st.text("0123456789xX, -.\n") | st.text(),
    st.fixed_dictionaries({}, optional={name: st.sampled_from(usual) for name, usual in OPTIONS.items()}),
    st.dictionaries(st.sampled_from(list(OPTIONS)) | st.text(), st.text(), max_size=1),
)
def test_the_command_works_or_exits_2_with_one_line(shape, usual, odd):
    options = {"--shape": shape} | usual | odd
    status, out, err = run_command("render", *(f"{name}={value}" for name, value in options.items()))
    assert (status == 0 and "cutlass_plugin_" in out) or (status == 2 and not out and is_one_line(err))


@seeded
@given(st.sampled_from(settings.ALL), st.text(st.characters(codec="utf-8", exclude_characters="\0")))
def test_a_setting_is_read_or_refused_in_one_line(setting, text):
    with mock.patch.dict(os.environ, {setting.variable: text}):
        try:
            setting()
        except SettingError as error:
            assert is_one_line(error)
            assert setting.variable in str(error)


@seeded
@given(st.sampled_from(DESIGNS), st.sampled_from(["spec", "config"]), st.data())
def test_no_field_of_a_spec_or_config_reaches_the_source(kernel, part, data):
    old = getattr(kernel, part)
    change = {data.draw(st.sampled_from(list(inspect.signature(type(old)).parameters))): data.draw(values)}
    refused_or_clean(
        lambda: replace(kernel, **{part: old.replace(**change) if part == "spec" else replace(old, **change)})
    )


PLACES = [
    lambda x: ACC * x,
    lambda x: ACC + Constant(x),
    lambda x: ACC.apply(x),
    lambda x: Epilogue.acc(x) + ACC,
    lambda x: Call(x, (ACC,)),
    lambda x: Call("neg", (x,)),
    lambda x: Call("neg", x),
    lambda x: ACC + Input(x, "row", "bf16"),
    lambda x: ACC + Input(0, x, "bf16"),
    lambda x: ACC + Input(0, "row", x),
    lambda x: Store(x, "bf16", ACC),
    lambda x: Store(0, x, ACC),
    lambda x: Store(0, "bf16", x),
]


@pytest.mark.parametrize("place", PLACES)
def test_no_part_of_an_epilogue_reaches_the_source(place):
    for value in [*ODD, *map(marked, [*WORDS, 0, 1, 1.5]), True, None]:
        refused_or_clean(lambda value=value: Kernel(GemmSpec("bf16", epilogue=place(value)), CONFIG))


@seeded
@given(st.sampled_from(["dtype", "scale_dtype", "group_size", "zeros"]), values)
def test_no_field_of_a_weight_format_reaches_the_source(field, value):
    def top_kernel():
        weights = WeightFormat(**{"dtype": "int4", "scale_dtype": "bf16", field: value})
        return cutlass_backend.candidates(GemmSpec("bf16", weights=weights), 1, 64, 128)[0]

    refused_or_clean(top_kernel)


def paths(data, path=()):
    keys = data if isinstance(data, dict) else range(len(data)) if isinstance(data, list) else ()
    return [each for key in keys for each in [(*path, key), *paths(data[key], (*path, key))]]


@seeded
@given(st.sampled_from(DESIGNS), json_values, st.data())
def test_nothing_in_a_stored_plan_reaches_the_source(kernel, value, data):
    plan = json.loads(Plan.single(kernel).dumps())
    *parents, last = data.draw(st.sampled_from(paths(plan)))
    reduce(getitem, parents, plan)[last] = value
    refused_or_clean(lambda: Plan.loads(json.dumps(plan)).kernel_for(1))


@seeded
@given(st.sampled_from(DESIGNS), st.integers(0, 80), st.integers(0, 4), st.text('019x_cks\n"') | st.text())
def test_nothing_in_a_name_reaches_the_source(kernel, start, length, text):
    refused_or_clean(lambda: kernel_named(kernel.name[:start] + text + kernel.name[start + length :]))
