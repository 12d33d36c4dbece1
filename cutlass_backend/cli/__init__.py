"""The `cutlass-backend` command. Only commands that need torch import it."""
