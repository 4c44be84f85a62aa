"""Namespaces for one seed. They need root, and end with its processes."""

import ctypes
import functools
import os
import shutil
import subprocess
import time

NEW_MOUNTS, NEW_IPC, NEW_NETWORK = 0x20000, 0x8000000, 0x40000000
RECURSIVELY_PRIVATE = 0x4000 | 0x40000
SET_CHILD_SUBREAPER = 36
ADDRESSES = ("10.77.0.1", "10.77.0.2")

_libc = ctypes.CDLL(None, use_errno=True)


@functools.cache
def available():
    if not all(map(shutil.which, ["unshare", "ip", "nft"])):
        return False
    trial = ["unshare", "--net", "--mount", "--ipc", "nft", "add", "table", "inet", "trial"]
    return subprocess.run(trial, capture_output=True).returncode == 0


def adopt_orphans():
    _call("prctl", SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def isolate_shared_memory():
    """Whatever is then found there is this seed's."""
    _call("unshare", NEW_MOUNTS | NEW_IPC)
    _call("mount", None, b"/", None, RECURSIVELY_PRIVATE, None)
    _call("mount", b"tmpfs", b"/dev/shm", b"tmpfs", 0, None)


def make_two():
    """Returns two networks that are joined by one wire. This process stays on the first."""
    networks = []
    for _ in ADDRESSES:
        _call("unshare", NEW_NETWORK)
        networks.insert(0, os.open("/proc/self/ns/net", os.O_RDONLY))
    far = f"/proc/{os.getpid()}/fd/{networks[1]}"
    wiring = f"link add name wire type veth peer name wire netns {far}\n"
    for host in (0, 1):
        _call("setns", networks[host], NEW_NETWORK)
        setup = f"address replace {ADDRESSES[host]}/24 dev wire\nlink set wire up\nlink set lo up\n"
        subprocess.run(["ip", "-batch", "-"], input=wiring + setup, text=True, check=True)
        wiring = ""
    for network in reversed(networks):
        _call("setns", network, NEW_NETWORK)
        while b"state UP" not in subprocess.check_output(["ip", "link", "show", "wire"]):
            time.sleep(0.05)
    return networks


def enter(network):
    os.environ["UCX_TLS"] = "tcp,self"  # Or its shared memory would carry data across a cut.
    _call("setns", network, NEW_NETWORK)
    _call("unshare", NEW_MOUNTS)
    _call("mount", b"sysfs", b"/sys", b"sysfs", 0, None)  # UCX lists the interfaces from there.


def cut(networks, resets):
    """Drops packets where they arrive, so that no sender is told, or answers them with resets."""
    verdict = "tcp flags & rst == 0 reject with tcp reset" if resets else "drop"
    rules = f"""table inet cut {{ chain incoming {{
        type filter hook input priority 0; iifname wire {verdict}; }}; }}"""
    for network in reversed(networks):
        _call("setns", network, NEW_NETWORK)
        subprocess.run(["nft", "-f", "-"], input=rules, text=True, check=True)


def _call(name, *arguments):
    if getattr(_libc, name)(*arguments) != 0:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
