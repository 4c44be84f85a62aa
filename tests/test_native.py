"""The tests of the C++ core that need no torch: kernels, the failure detector, groups."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from ucc_safe import _native


@pytest.mark.slow  # It compiles the core again.
@pytest.mark.timeout(900)
def test_native_tests_pass(tmp_path):
    info = _native.build_info()
    env = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "UCC_HOME": info["ucc_home"],
        "UCX_HOME": info["ucx_home"],
        "UCC_SAFE_NATIVE_BUILD": str(tmp_path),
    }
    script = Path(__file__).with_name("native") / "run"
    done = subprocess.run([script], env=env, capture_output=True, text=True)
    assert done.returncode == 0, (done.stdout + done.stderr)[-6000:]
    assert "256 members learnt of a death" in done.stdout
