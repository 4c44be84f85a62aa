"""Makes the bundled RDMA plugins load whatever rdma-core the host has, if any.

They were linked to a newer rdma-core than most hosts have. We rename the libraries that they need,
libibverbs to uccibverbs and so on, and supply the new names twice:

- lib/ has ELF auxiliary filters, which pass each symbol on to the host's library. They define the
  symbol versions that it may lack, and answer "not supported" for the few newer functions.
- lib/rdma-core/ has conda-forge's own, which csrc/engines/ucc/library.cpp loads in their place if
  the host's does not serve. Under the new names, NCCL and MPI never get these by mistake.
"""

import re
import subprocess
import tempfile
from pathlib import Path

# The functions that UCX uses and rdma-core 35 lacks, and what each returns when it fails.
_NEWER_FUNCTIONS: dict[str, dict[str, str]] = {
    "ibverbs": {"ibv_query_port_speed": "EOPNOTSUPP"},
    "mlx5": {"mlx5dv_get_data_direct_sysfs_path": "EOPNOTSUPP", "mlx5dv_reg_dmabuf_mr": "0"},
    "efa": {},
}


def bundle_rdma(rdma_core: Path, libnl: Path, lib: Path, compiler: str) -> None:
    """Adds to `lib`, which holds the plugins, from the two unpacked packages."""
    for plugin in lib.glob("ucx/libuct_*"):
        plugin.write_bytes(_renamed(plugin.read_bytes()))

    (lib / "rdma-core").mkdir()
    base = [libnl / "lib/libnl-3.so.200", libnl / "lib/libnl-route-3.so.200"]
    providers = rdma_core.glob("lib/libibverbs/*.so")
    for source in (*base, rdma_core / "lib/libibverbs.so.1", *providers):
        name = _renamed(source.name.encode()).decode()
        (lib / "rdma-core" / name).write_bytes(_renamed(source.read_bytes()))

    for name in _NEWER_FUNCTIONS:
        _link_filter(name, rdma_core / f"lib/lib{name}.so.1", lib / f"ucc{name}.so.1", compiler)


def _renamed(data: bytes) -> bytes:
    # The names keep their length, so that nothing in an ELF file moves.
    return re.sub(rb"lib(?=(ibverbs|mlx5|efa|nl-3|nl-route-3)\.so\.\d)", b"ucc", data)


def _link_filter(name: str, newest: Path, output: Path, compiler: str) -> None:
    source = "#include <errno.h>\n"
    for function, failure in _NEWER_FUNCTIONS[name].items():
        source += f"long {function}(void) {{ errno = EOPNOTSUPP; return {failure}; }}\n"
    versions = set(re.findall(rf"{name.upper()}_\d+\.\d+".encode(), newest.read_bytes()))
    with tempfile.NamedTemporaryFile(buffering=0) as script:
        script.writelines(version + b" {};\n" for version in sorted(versions))
        link = f"-Wl,-soname,{output.name},--auxiliary,{newest.name},--version-script,{script.name}"
        command = [compiler, "-shared", "-fPIC", link, "-x", "c", "-", "-o", str(output)]
        subprocess.run(command, input=source.encode(), check=True)
