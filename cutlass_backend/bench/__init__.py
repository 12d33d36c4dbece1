"""The measurements behind docs/benchmarks.md. Each section is a function from Options to a Report."""
