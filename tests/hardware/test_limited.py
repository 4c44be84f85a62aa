"""A step of the hardware check that hangs must not keep the GPU from the next one."""

import subprocess
import sys
from pathlib import Path

# In a process of its own, because run_until ends all of its caller's children.
HANG = """
import pathlib, sys, time
from limited import run_until
command = ["sh", "-c", "trap '' INT; setsid sleep 60 & echo $!; sleep 60"]
assert run_until(time.monotonic() + 2, command, pathlib.Path(sys.argv[1])) is None
"""


def test_a_hang_is_ended_with_its_ranks_in_other_sessions(tmp_path):
    log = tmp_path / "log"
    here = Path(__file__).parent
    subprocess.run([sys.executable, "-c", HANG, log], cwd=here, check=True, timeout=30)
    assert not Path("/proc", log.read_text().strip()).exists()
