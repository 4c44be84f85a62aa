"""Builds and installs the test device. See fake_device.cpp."""

import importlib.util
import os
import subprocess
import sysconfig
import types
from pathlib import Path

import torch
import torch.distributed as dist

from ucc_safe import _delegates

NAME = "fake"
SOURCE = Path(__file__).with_name("fake_device.cpp")


def build(folder):
    root = Path(torch.__file__).parent
    library = folder / "fake_device.so"
    includes = [root / "include", sysconfig.get_path("include")]
    command = [
        os.environ.get("CXX", "c++"),
        "-std=c++20",
        "-shared",
        "-fPIC",
        "-fvisibility=hidden",
    ]
    command += [f"-isystem{path}" for path in includes]
    command += [SOURCE, "-o", library, f"-L{root / 'lib'}"]
    subprocess.run([*command, "-lc10", "-ltorch_cpu", "-ltorch_python"], check=True)
    return library


def install(library, why_no_ucc):
    """Once for each process, so call it in a rank. Returns the device's controls."""
    torch.utils.rename_privateuse1_backend(NAME)
    module = types.ModuleType(NAME)
    module.is_available = module.is_initialized = lambda: True
    module.current_device = lambda: 0
    module.device_count = lambda: 1
    torch._register_device_module(NAME, module)
    spec = importlib.util.spec_from_file_location("fake_device", library)
    controls = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(controls)
    torch.library.impl(
        "aten::view_as_real", "PrivateUse1", lambda x: x.unsqueeze(-1).view(x.dtype.to_real())
    )
    dist.Backend.backend_capability["ucc_safe"].append(NAME)
    _delegates.WHY_UCC_IS_MISSING[NAME] = lambda: why_no_ucc
    return controls
