"""The measurements behind docs/benchmarks.md. Each section of `cutlass-backend bench` is a function from Options to a
Report, and cli/bench.py lists them. Only `report`, `results` and `plot` can be imported without torch.
"""
