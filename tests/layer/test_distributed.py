"""DDP and FSDP2 on two real ranks, started once for all the checks in distributed_checks.py."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.layer import distributed_checks

ROOT = Path(__file__).parents[2]
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}


@pytest.mark.slow
def test_two_ranks(tmp_path):
    command = [sys.executable, "-m", distributed_checks.__name__]
    ranks = [
        subprocess.Popen([*command, rank, tmp_path], cwd=ROOT, env=os.environ | LOOPBACK) for rank in "01"
    ]
    try:
        assert [rank.wait(timeout=300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    for rank in "01":
        failures = json.loads((tmp_path / f"{rank}.json").read_text())
        assert len(failures) == len(distributed_checks.CHECKS)
        assert not any(failures.values()), "\n".join(failures.values())
