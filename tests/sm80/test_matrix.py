"""The shared matrix of ops, on sm80 kernels."""

from cutlass_backend.spec import Arch
from tests.gpu.hazards import Hazards
from tests.gpu.layers import Layers
from tests.gpu.programs import Programs
from tests.gpu.properties import Properties
from tests.gpu.single import SingleKernels


class TestMatrix(SingleKernels, Layers, Programs, Properties, Hazards):
    arch = Arch.SM80
