"""Which rdma-core the bundled UCX runs on. The card is only files in a made-up sysfs.

UCC_SAFE_TEST_OLD_RDMA names a folder that holds Debian 12's libibverbs1, ibverbs-providers and
libnl packages, unpacked.
"""

import ctypes
import ctypes.util
import os
import subprocess
from pathlib import Path

import pytest

from hosts import MS_BIND, MS_PRIVATE, MS_REC, NAMESPACES, mount
from packaging_stand_ins import shared_library, write
from ucc_safe import _native

pytestmark = [
    pytest.mark.skipif(_native.build_info()["ucc_source"] != "bundled", reason="no bundled UCC"),
    pytest.mark.skipif(os.path.exists("/sys/class/infiniband"), reason="this kernel has real RDMA"),
]
needs_no_rdma_core = pytest.mark.skipif(
    ctypes.util.find_library("ibverbs") is not None, reason="this machine has rdma-core"
)

PLUGINS = {"libuct_ib.so.0", "libuct_ib_mlx5.so.0", "libuct_ib_efa.so.0"}
BASE = ["libnl-3.so.200", "libnl-route-3.so.200", "libibverbs.so.1"]
PROVIDERS = ["libmlx5.so.1", "libefa.so.1"]


def old_rdma_core(names):
    if not (folder := os.environ.get("UCC_SAFE_TEST_OLD_RDMA")):
        pytest.skip("UCC_SAFE_TEST_OLD_RDMA names no folder with an old rdma-core")
    return [next(Path(folder).rglob(name)) for name in names]


def plug_in_card(folder):
    """Shows this process a ConnectX-6, which can be listed but not opened."""
    for name, text in {
        "infiniband_verbs/abi_version": "6",
        "infiniband_verbs/uverbs0/abi_version": "1",
        "infiniband_verbs/uverbs0/dev": "231:192",
        "infiniband_verbs/uverbs0/ibdev": "mlx5_0",
        "infiniband/mlx5_0/node_type": "1: CA",
        "infiniband/mlx5_0/device/modalias": "pci:v000015B3d0000101Bsv0",
    }.items():
        write(folder / "sys/class" / name, text + "\n")
    os.environ["SYSFS_PATH"] = str(folder / "sys")
    write(folder / "dev/infiniband/uverbs0")
    (folder / "dev/shm").mkdir()
    assert ctypes.CDLL(None).unshare(NAMESPACES["mnt"]) == 0
    mount("none", "/", flags=MS_REC | MS_PRIVATE)
    mount(folder / "dev", "/dev", flags=MS_BIND)


@pytest.fixture
def start_ucx(run):
    """Returns the files that are mapped once UCX runs, and how many cards its libibverbs lists."""

    def start_ucx(host_libraries=(), card=False):
        if card and subprocess.run(["unshare", "-m", "true"], capture_output=True).returncode:
            pytest.skip("making up a card needs a mount namespace, and so root")

        def body(me):
            if card:
                plug_in_card(me.folder)
            for path in host_libraries:
                ctypes.CDLL(str(path))
            _native.load().locate_ucc(_native.ucc_libraries())
            _native.load().describe_ucc()
            maps = Path("/proc/self/maps").read_text().splitlines()
            cards = ctypes.c_int()
            ctypes.CDLL("libuct_ib.so.0").ibv_get_device_list(ctypes.byref(cards))
            return {Path(line.split()[-1]).name for line in maps}, cards.value

        return run(body, 1, init=False, env={"UCX_NET_DEVICES": "lo"}).values[0]

    return start_ucx


def uses_bundled_rdma_core(mapped):
    return "uccnl-3.so.200" in mapped


@pytest.mark.parametrize("card", [False, True])
def test_an_older_rdma_core_serves(start_ucx, card):
    mapped, cards = start_ucx(old_rdma_core(BASE + PROVIDERS), card)
    assert mapped >= PLUGINS and cards == card
    assert not uses_bundled_rdma_core(mapped)


@needs_no_rdma_core
@pytest.mark.parametrize("card", [False, True])
def test_a_host_without_rdma_core_gets_the_bundled_one(start_ucx, card):
    mapped, cards = start_ucx(card=card)
    assert mapped >= PLUGINS and cards == card
    assert uses_bundled_rdma_core(mapped)


@needs_no_rdma_core
def test_a_host_without_a_provider_for_its_card_gets_the_bundled_one(start_ucx):
    mapped, cards = start_ucx(old_rdma_core(BASE), card=True)
    assert mapped >= PLUGINS and cards == 1
    assert uses_bundled_rdma_core(mapped)


def test_too_old_an_rdma_core_is_passed_over(start_ucx, tmp_path):
    shared_library(tmp_path / "libibverbs.so.1")
    mapped, _ = start_ucx([tmp_path / "libibverbs.so.1"])
    assert mapped >= PLUGINS and uses_bundled_rdma_core(mapped)


@needs_no_rdma_core
def test_other_libraries_do_not_get_the_bundled_rdma_core(run):
    def body(me):
        _native.load().locate_ucc(_native.ucc_libraries())
        _native.load().describe_ucc()
        ctypes.CDLL("uccibverbs.so.1")
        for name in BASE[2:] + PROVIDERS:
            with pytest.raises(OSError, match="cannot open shared object file"):
                ctypes.CDLL(name)

    run(body, 1, init=False, env={"UCX_NET_DEVICES": "lo"})
