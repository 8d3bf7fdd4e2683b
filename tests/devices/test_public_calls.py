"""Runs `public_calls.py` in a process of its own, since its device cannot be unregistered."""

import subprocess
import sys
from pathlib import Path

import pytest

CALLS = Path(__file__).with_name("public_calls.py")


@pytest.mark.slow
def test_every_public_call_works_on_a_second_device():
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", CALLS]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
