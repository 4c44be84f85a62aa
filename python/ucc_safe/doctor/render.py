"""Formats a report as text. The findings come last, so they stay on the screen."""

import textwrap
from collections.abc import Iterator

from ..wording import name_ranks
from . import facts
from .report import Finding, Json, Report

_WIDTH = 100
_MAX_PATHS = 64


def render(report: Report) -> str:
    lines = []
    if report.hosts:  # Differences on other hosts are reported as findings.
        lines += [report.hosts[0]["name"], *_table(list(_host_rows(report.hosts[0]))), ""]
    if report.world_size > 1:
        rows = [
            [host["name"], name_ranks(host["ranks"]), _engine_results(host)]
            for host in report.hosts
        ]
        lines += [f"{report.world_size} ranks under {report.launcher}", *_table(rows), ""]
    if report.paths:
        lines += ["network, by one TCP stream", *_path_lines(report), ""]
    for finding in report.distinct_findings():
        lines += [*_finding_lines(finding, report.world_size), ""]
    return "\n".join([*lines, _verdict(report)])


def _host_rows(host: Json) -> Iterator[list[str]]:
    for name, one in host["software"].items():
        yield [name, f"{one['version']} at {one['path']}"]
    if build := host["build"]:
        ucc = f"with UCC from {build['ucc_source']}" if facts.has_ucc(host) else "without UCC"
        yield ["built for", f"torch {build['torch_version']}, {ucc}"]
        if omitted := build["cuda_plugins_omitted"]:
            yield ["CUDA plugins", f"left out: {omitted}"]
    yield ["kernels", host["instruction_set"] or "unknown"]
    for one in host["interfaces"]:
        speed = f", {one['mbps'] / 1000:g} Gb/s" if one["mbps"] else ""
        yield ["interface", f"{one['name']} {one['address']}, MTU {one['mtu']}{speed}"]
    yield ["transports", ", ".join(host["transports"]) or "none"]
    ports = [f"{port['name']} ({port['state']})" for port in host["rdma_ports"]]
    yield ["RDMA ports", ", ".join(ports) or "none"]
    yield ["GPUs", ", ".join(gpu["name"] for gpu in host["gpus"]) or "none"]
    shm, limits = host["dev_shm"], host["limits"]
    yield ["/dev/shm", f"{_bytes(shm['free'])} free of {_bytes(shm['size'])}" if shm else "absent"]
    yield ["descriptors", str(limits["descriptors"] or "unlimited")]
    yield ["locked memory", _bytes(limits["locked_memory"])]
    for name, one in host["settings"].items():
        origin = " (default)" if one["value"] == one["default"] else ""
        yield ["setting", f"{name}={one['value']}{origin}"]
    for name, value in host["environment"].items():
        yield ["setting", f"{name}={value}"]
    yield ["two-rank tests", _engine_results(host)]


def _engine_results(host: Json) -> str:
    results = [f"{name} {one['result']}" for name, one in host["engines"].items()]
    return ", ".join(results) or "not run"


def _path_lines(report: Report) -> list[str]:
    names = {host["ranks"][0]: host["name"] for host in report.hosts}
    if len(set(names.values())) < len(names):
        names = {rank: f"{name} (rank {rank})" for rank, name in names.items()}
    paths = report.paths
    if len(paths) > _MAX_PATHS:
        paths = sorted(paths, key=lambda path: path["gbps"] or 0)[:_MAX_PATHS]
    rows = [
        [
            f"{names[path['from']]} -> {names[path['to']]}",
            path["interface"],
            path["address"],
            path["error"] or f"{path['round_trip_us']:.0f} us round trip, {path['gbps']:.3g} Gb/s",
        ]
        for path in paths
    ]
    rest = len(report.paths) - len(paths)
    return _table(rows) + ([f"  These are the worst; --json has the other {rest}."] if rest else [])


def _finding_lines(finding: Finding, world_size: int) -> Iterator[str]:
    where = f" on {name_ranks(finding.ranks)}" if 0 < len(finding.ranks) < world_size else ""
    for text in (f"{finding.severity}{where}: {finding.text}", f"  remedy: {finding.remedy}"):
        first, *rest = text.splitlines()
        yield textwrap.fill(
            first, _WIDTH, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False
        )
        yield from (f"  {line}" for line in rest)  # Tables and commands must not be wrapped.


def _verdict(report: Report) -> str:
    if not report.ok:
        return "A job would fail."
    if not report.complete or report.job is None:
        return "Nothing was found that would fail a job, but the checks are incomplete."
    engines = " and ".join(report.job["engines"])
    return f"A job would run, with {engines} on {report.job['interface']}."


def _table(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _bytes(count: int | None) -> str:
    if count is None:
        return "unlimited"
    shift, unit = (30, "GiB") if count >> 30 else (20, "MiB") if count >> 20 else (10, "KiB")
    return f"{count / (1 << shift):.4g} {unit}"
