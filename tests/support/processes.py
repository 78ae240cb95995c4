"""Other Python processes."""

import os
import subprocess
import sys
import textwrap

import pytest

alone = pytest.mark.skipif("PYTEST_XDIST_WORKER" in os.environ, reason="needs a quiet machine")


def start_python(code, **environment):
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(code)],
        env={**os.environ, **{name: str(value) for name, value in environment.items()}},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def output_of(process, timeout=300):
    output, errors = process.communicate(timeout=timeout)
    assert process.returncode == 0, errors
    return output.strip()
