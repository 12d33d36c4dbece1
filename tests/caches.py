"""Other processes that use a test's cache."""

import os
import shutil
import subprocess
import sys

import pytest

_WITHOUT_PRIVILEGES = "--bounding-set=-all", "--inh-caps=-all"


def python(script, *arguments, obeying_modes=False, **variables):
    """What it prints. Permission bits bind root only once it has given up its capabilities."""
    command = [sys.executable, "-u", "-c", script, *map(str, arguments)]
    if obeying_modes and os.geteuid() == 0:
        prefix = [shutil.which("setpriv"), *_WITHOUT_PRIVILEGES]
        if not prefix[0] or subprocess.run([*prefix, "true"], check=False).returncode:
            pytest.skip("root needs setpriv to obey permission bits")
        command = prefix + command
    return subprocess.check_output(command, env=os.environ | variables, text=True, timeout=300)


def as_user(user, group):
    """The start of a script. It imports first, since that user may be unable to read this Python."""
    imports = "import os\nfrom cutlass_backend.jit import cache"
    return f"{imports}\nos.setgroups([{group}]); os.setgid({user}); os.setuid({user})"


def make_read_only(directory):
    subprocess.run(["chmod", "-R", "a-w", directory], check=True)
