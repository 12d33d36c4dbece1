"""Edits that give a real lean kernel a fault."""

from dataclasses import replace
from typing import NamedTuple

from cutlass_backend.kernels import registry

_BODY = "  Kernel::run(parts.own());"
_SPIN = """
  for (unsigned long long start = 0, now = 0; now - start < 8000000000ull; start = start ? start : now)
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
"""
_ONE_MORE_ROW = """
#undef cutlass_plugin_launch
CUTLASS_PLUGIN_EXPORT CutlassPluginStatus cutlass_plugin_launch(const CutlassPluginArgs* args) {
  CutlassPluginArgs taller = *args;
  taller.m++;
  return launch_as_asked(&taller);
}
"""


class Fault(NamedTuple):
    cause: str  # in the warning
    old: str = ""
    new: str = ""
    host: str = "@"  # around the launcher


FAULTS = {
    "wrong": Fault("checked values are wrong", "(acc, in0)", "(acc * 1.1f, in0)"),
    "overrun": Fault(
        "bytes outside the output were written", host="#define cutlass_plugin_launch launch_as_asked\n@" + _ONE_MORE_ROW
    ),
    "illegal address": Fault("CUDA error 700", _BODY, 'asm volatile("st.global.u32 [%0], 0;" :: "l"(16ull));' + _BODY),
    "stall": Fault("still running after 2 s", _BODY, _SPIN + _BODY),  # it ends by itself after 8 s
    "build": Fault("it is broken", _BODY, "#error it is broken"),
}


def spoil(kernel, fault, monkeypatch):
    sources, render = registry.render(kernel), registry.render
    assert fault.old in sources.device
    spoilt = replace(
        sources, device=sources.device.replace(fault.old, fault.new), host=fault.host.replace("@", sources.host)
    )
    monkeypatch.setattr(registry, "render", lambda each: spoilt if each == kernel else render(each))
