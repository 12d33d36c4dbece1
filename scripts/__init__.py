"""The logic of the scripts that are written in Python. It is not part of the wheel."""
