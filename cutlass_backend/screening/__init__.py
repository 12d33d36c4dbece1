"""Tries each new kernel in a worker process, and remembers the verdicts. It knows nothing of torch."""
