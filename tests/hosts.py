"""Hosts made of namespaces, joined to each other and to nothing else.

A host has its own network, name, boot id, IPC and /dev/shm. Only descriptors keep it alive, so it
ends with the test, however that ends. A forked rank moves in with `host.enter()`.
"""

import contextlib
import ctypes
import json
import os
import shutil
import signal
import subprocess
import time
import traceback
import uuid

import pytest

NAMESPACES = {"net": 0x40000000, "uts": 0x04000000, "ipc": 0x08000000, "mnt": 0x00020000}
CLONE_NEWPID = 0x20000000
MS_BIND, MS_REC, MS_PRIVATE = 1 << 12, 1 << 14, 1 << 18

_libc = ctypes.CDLL(None, use_errno=True)


def _call(function, *arguments):
    if getattr(_libc, function)(*arguments) != 0:
        raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")


def mount(source, target, kind="", flags=0, options=""):
    source, target, kind, options = map(os.fsencode, (source, target, kind, options))
    _call("mount", source, target, kind, ctypes.c_ulong(flags), options)


def enter_container():
    """Goes on as process 1 of a new container, which shares its host's network and name."""
    alarm, _ = signal.getitimer(signal.ITIMER_REAL)
    _call("unshare", CLONE_NEWPID | NAMESPACES["ipc"] | NAMESPACES["mnt"])
    if pid := os.fork():
        os.waitpid(pid, 0)
        os._exit(1)
    signal.setitimer(signal.ITIMER_REAL, alarm)
    mount("proc", "/proc", "proc")
    mount("tmpfs", "/dev/shm", "tmpfs")


class Host:
    def __init__(self, folder, name, boot_id, shm_size):
        self.name = name
        self.folder = folder
        self.addresses = {}  # By interface.
        self._namespaces = {}
        folder.mkdir()
        (folder / "boot_id").write_text(f"{boot_id}\n")
        (folder / "hosts").write_text("127.0.0.1 localhost\n")
        (folder / "nsswitch.conf").write_text("hosts: files\n")
        if (pid := os.fork()) == 0:
            try:
                self._furnish(shm_size)
                os.kill(os.getpid(), signal.SIGSTOP)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        assert os.WIFSTOPPED(os.waitpid(pid, os.WUNTRACED)[1]), "the host did not start"
        try:
            for kind in NAMESPACES:
                self._namespaces[kind] = os.open(f"/proc/{pid}/ns/{kind}", os.O_RDONLY)
        finally:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
        self.ip("link set lo up")

    def _furnish(self, shm_size):
        _call("unshare", sum(NAMESPACES.values()))
        mount("none", "/", flags=MS_REC | MS_PRIVATE)
        _call("sethostname", self.name.encode(), ctypes.c_size_t(len(self.name)))
        mount("sysfs", "/sys", "sysfs")  # It shows the network of whoever mounts it.
        mount("tmpfs", "/dev/shm", "tmpfs", options=f"size={shm_size}")
        mount(self.folder / "boot_id", "/proc/sys/kernel/random/boot_id", flags=MS_BIND)
        for name in ("hosts", "nsswitch.conf"):
            if os.path.exists(f"/etc/{name}"):
                mount(self.folder / name, f"/etc/{name}", flags=MS_BIND)

    def close(self):
        for descriptor in self._namespaces.values():
            os.close(descriptor)

    def enter(self):
        """Moves the calling process here. It must have one thread, as it has after a fork."""
        folder = os.getcwd()
        for descriptor in self._namespaces.values():
            _call("setns", descriptor, 0)
        os.chdir(folder)

    def path(self, kind):
        return f"/proc/{os.getpid()}/fd/{self._namespaces[kind]}"

    def command(self, *words, script=""):
        enter = ["nsenter", f"--net={self.path('net')}", f"--mount={self.path('mnt')}"]
        done = subprocess.run(
            [*enter, *words], input=script, capture_output=True, text=True, timeout=30
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    def ip(self, *lines):
        self.command("ip", "-batch", "-", script="\n".join(lines) + "\n")

    def configure(self, interface, address):
        self.addresses[interface] = address
        self.ip(
            f"link set {interface} addrgenmode none",
            f"address add {address}/{'64 nodad' if ':' in address else '24'} dev {interface}",
            f"link set {interface} up",
        )

    def await_carriers(self):
        deadline = time.monotonic() + 30
        while "NO-CARRIER" in self.command("ip", "link"):
            assert time.monotonic() < deadline
            time.sleep(0.02)

    def add_dead_end(self, interface, address):
        """An interface that is up and leads nowhere, as a container bridge does."""
        self.ip(f"link add {interface} type veth peer name stub", "link set stub up")
        self.configure(interface, address)
        self.await_carriers()

    def claim_speed(self, interface, mbps):
        claim = self.folder / f"{interface}.speed"
        claim.write_text(f"{mbps}\n")
        self.command("mount", "--bind", claim, f"/sys/class/net/{interface}/speed")

    def resolve(self, name, address):
        with (self.folder / "hosts").open("a") as file:
            file.write(f"{address} {name}\n")

    def reject(self, match):
        """Answers TCP packets with resets, as a firewall may."""
        self.drop(f"{match} tcp flags & rst == 0", "reject with tcp reset")

    def drop(self, match, verdict="drop"):
        """Drops the packets as they arrive, so that their sender is told nothing."""
        rules = f"""
            add table inet test
            add chain inet test arrivals {{ type filter hook input priority 0; }}
            add rule inet test arrivals {match} {verdict}
        """
        self.command("nft", "-f", "-", script=rules)

    def traffic(self, interface="eth0"):
        """Returns the bytes sent and received so far, with all headers."""
        (link,) = json.loads(self.command("ip", "-json", "-stats", "link", "show", interface))
        return link["stats64"]["tx"]["bytes"], link["stats64"]["rx"]["bytes"]


class Cluster(list):
    """The hosts, and a switch for each of their networks."""

    def __init__(self, hosts, switches):
        super().__init__(hosts)
        self._switches = switches

    def add_network(self, interface, prefix):
        """Host i gets the address `prefix` followed by i + 1."""
        lines = [f"link add {interface} type bridge mcast_snooping 0"]
        for i, host in enumerate(self):
            port = f"{interface}p{i}"
            lines += [
                f"link add {port} type veth peer name {interface} netns {host.path('net')}",
                f"link set {port} addrgenmode none",
                f"link set {port} master {interface} up",
            ]
        self._switches.ip(
            *lines, f"link set {interface} addrgenmode none", f"link set {interface} up"
        )
        for i, host in enumerate(self):
            host.configure(interface, f"{prefix}{i + 1}")
        for host in (*self, self._switches):
            host.await_carriers()


@pytest.fixture(name="hosts")
def hosts_fixture(tmp_path):
    """hosts(count, prefix=..., twins=..., shm_size=...) builds a Cluster, joined by eth0.

    No host's name resolves until a test says so. Twins have the same name and boot id.
    """
    if os.geteuid() != 0 or not all(map(shutil.which, ["ip", "nft", "nsenter", "unshare"])):
        pytest.skip("making hosts needs root, iproute2, nftables and util-linux")
    if refusal := subprocess.run(["unshare", "-nm", "true"], capture_output=True).stderr:
        pytest.skip(f"root may not make namespaces here: {refusal.decode().strip()}")

    with contextlib.ExitStack() as stack:

        def build(count=2, *, prefix="198.18.0.", twins=False, shm_size="256m"):
            def host(label):
                name, boot_id = ("twin", uuid.UUID(int=1)) if twins else (label, uuid.uuid4())
                made = Host(tmp_path / label, name, boot_id, shm_size)
                return stack.enter_context(contextlib.closing(made))

            cluster = Cluster([host(f"node{i}") for i in range(count)], host("switches"))
            cluster.add_network("eth0", prefix)
            return cluster

        yield build


@pytest.fixture(name="run_on")
def run_on_fixture(run):
    """run_on(cluster, body, places): rank i runs prepare(me), init and body on host places[i]."""

    def run_on(cluster, body, places=(0, 0, 1, 1), *, prepare=None, init=True, **options):
        def moved(me):
            cluster[places[me.rank]].enter()
            arguments = prepare(me) if prepare else None
            if init:
                me.init(**arguments or {})
            return body(me)

        return run(moved, len(places), init=False, **options)

    return run_on
