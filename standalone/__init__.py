"""The home of standalone C++ programs for kernels. They may use templates/abi.h, and never torch."""
