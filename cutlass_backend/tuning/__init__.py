"""Checks and times candidates, and remembers the winners."""
