"""Runs the doctor's checks in order.

They run in a child process, which sends the report so far before each step. The parent loads
neither torch nor native code, so it can print a report in time even after a crash or a hang.
"""

import contextlib
import time
from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from enum import Enum

from .. import _native
from ..launchers import Launch, detect, pmi
from ..wording import name_ranks
from . import advice, child, facts, network_test
from .child import Deadline
from .exchange import Exchange
from .report import Finding, Json, Report

_SPARE_SECONDS = 2.0  # For starting Python and for printing.
# Launchers kill all ranks when one fails, so the others give rank 0 this long to print.
_GRACE_SECONDS = 1.0


class Step(Enum):
    TORCH = "importing torch"
    EXTENSION = "loading the extension"
    HOST = "checking this host"
    RENDEZVOUS = "meeting the other ranks"
    NETWORK = "probing the network"
    JOB = "running the test job"
    RESULTS = "collecting the results"


# Every job takes these steps too, so a crash in one of them is an error, not a warning.
_REMEDY_BY_STEP = {
    Step.TORCH: "Install a torch that this Python can import.",
    Step.EXTENSION: advice.REINSTALL,
    Step.RENDEZVOUS: advice.START_ALL_RANKS,
    Step.JOB: "Run the job with UCC_SAFE_REPORT_DIR set, and then `ucc-safe explain`.",
}


def run_checks(limit: float) -> Report:
    """Checks this host, or under a launcher all hosts of the job, within `limit` seconds."""
    try:
        launch = detect()
    except ValueError as error:
        remedy = "Correct the launcher's variables, or unset them to check this host alone."
        return Report("unknown", 0, findings=[Finding("error", str(error), remedy)])
    if launch.launcher == "mpich":
        pmi.finalize_at_exit()  # The child talks to mpirun, and runs no exit hooks.
    deadline = Deadline(limit - _SPARE_SECONDS)
    checks = _Checks(launch, deadline)
    with child.start(lambda: ((step, checks.report) for step in checks.run()), deadline) as wait:
        result = wait()
    step, report = result.value or (Step.TORCH, checks.report)
    if result.error:
        text = f"the doctor stopped while {step.value}: {result.error}"
        if step in _REMEDY_BY_STEP and (step is Step.RENDEZVOUS or not result.timed_out):
            report.findings.append(Finding("error", text, _REMEDY_BY_STEP[step], [launch.rank]))
        else:
            report.findings.append(Finding("warning", text, advice.MORE_TIME, [launch.rank]))
        report.complete, report.should_print = False, True
    return report


class _Checks:
    def __init__(self, launch: Launch, deadline: Deadline) -> None:
        self._launch, self._deadline = launch, deadline
        self._host: Json = facts.system() | {"ranks": [launch.rank]}
        self.report = Report(launch.launcher, launch.world_size, [self._host])

    def run(self) -> Iterator[Step]:
        """Yields each step before it starts."""
        import torch

        torch.set_num_threads(1)  # A thread pool would not survive the forks.
        self._host["software"]["torch"] = {"version": torch.__version__, "path": torch.__path__[0]}
        yield Step.EXTENSION
        loaded = self._load_extension()
        yield Step.HOST
        alone = self._launch.world_size == 1
        deadline = self._deadline.share(0.9 if alone else 0.4)
        self._check_host(loaded, deadline)
        yield Step.HOST  # Again, to send the facts before the engines are tested.
        if self.report.ok and self._launch.local_rank == 0:
            self._test_engines(alone, deadline)
        if not alone:
            yield from self._check_cluster()
        yield Step.RESULTS

    def _add(self, findings: Iterable[Finding], rank: int | None = None) -> None:
        ranks = [self._launch.rank if rank is None else rank]
        self.report.findings += [replace(one, ranks=ranks) for one in findings]

    def _load_extension(self) -> bool:
        try:
            self._host["build"] = _native.build_info()
            self._host["instruction_set"] = _native.load().instruction_set()
        except ImportError as error:
            problem, found, command = str(error).partition(". Rebuild it")
            remedy = f"Rebuild it{command}" if found else advice.REINSTALL
            self._add([Finding("error", problem, remedy)])
            return False
        self._host["interfaces"] = facts.interfaces()
        try:
            self._host["settings"] = facts.settings()
        except ValueError as error:
            self._add([Finding("error", str(error), "Correct that setting, or unset it.")])
        return True

    def _check_host(self, loaded: bool, deadline: Deadline) -> None:
        with child.start(facts.gpus, deadline.share(0.5)) as wait:
            if loaded and facts.has_ucc(self._host):
                self._check_ucc(deadline.share(0.5))
            gpus = wait()
        self._host["gpus"] = gpus.value or []
        if gpus.error:
            text = f"cannot list the GPUs: {gpus.error}"
            self._add([Finding("warning", text, "Check the driver, as with `nvidia-smi`.")])
        self._add(advice.on_host(self._host, self._launch.world_size))

    def _check_ucc(self, deadline: Deadline) -> None:
        with child.start(facts.ucc, deadline) as wait:
            ucc = wait()
        if ucc.error:
            remedy = f"Check UCX_* and UCC_* variables. If a library is missing: {advice.REINSTALL}"
            self._add([Finding("warning", f"UCC does not start: {ucc.error}", remedy)])
        else:
            software, self._host["transports"], unused_ports = ucc.value
            self._host["software"] |= software
            if unused_ports:
                text = f"RDMA ports would go unused: {unused_ports}"
                remedy = "Mend that, or jobs on several hosts will be slower than they could be."
                self._add([Finding("warning", text, remedy)])

    def _test_engines(self, alone: bool, deadline: Deadline) -> None:
        from . import job_test  # Imports torch.

        engines = job_test.engines_to_test(self._host) + ([job_test.AS_SET] if alone else [])
        self._host["engines"] = outcomes = job_test.run_pairs(engines, self._host, deadline)
        self.report.job = job = outcomes.pop(job_test.AS_SET, None)
        if job:
            self._add_job_outcomes({self._launch.rank: job})
        for engine, outcome in outcomes.items():
            if not job or outcome["error"] != job["error"]:
                self._add(advice.on_engine(engine, outcome))

    def _add_job_outcomes(self, outcomes: dict[int, Json]) -> None:
        for rank, outcome in outcomes.items():
            self._add(advice.on_job(outcome), rank)
            if outcome["result"] != "passed":
                self.report.job = outcome
            if outcome["result"] == "unfinished":
                self.report.complete = False

    def _check_cluster(self) -> Iterator[Step]:
        from . import job_test  # Imports torch.

        yield Step.RENDEZVOUS
        rank, size = self._launch.rank, self._launch.world_size
        arrival = self._deadline.share(0.6)
        try:
            exchange = Exchange(self._launch, arrival)
        except (ValueError, RuntimeError, OSError) as error:
            text = f"cannot meet the other ranks: {child.describe(error)}"
            self._add([Finding("error", text, advice.START_ALL_RANKS)])
            return
        exchange.post("host", asdict(self.report))
        plan = self._merge(exchange.collect("host", range(size), arrival)) if rank == 0 else None
        plan = exchange.broadcast("plan", plan, self._deadline)

        yield Step.NETWORK
        if len(plan["leaders"]) > 1:
            if rank in plan["leaders"]:
                self._test_network(exchange, plan["leaders"])
            # The job must wait, or its traffic would spoil the measurements.
            exchange.broadcast("go-ahead", True, self._deadline)
        if plan["run_job"]:
            yield Step.JOB
            device = job_test.device_for_job(self._host, self._launch.local_rank)
            deadline = self._deadline.share(0.8)
            self.report.job = job_test.run_rank(exchange.store, rank, size, deadline, device)
            exchange.post("job", self.report.job)
            yield Step.RESULTS
            if rank == 0:
                outcomes = exchange.collect("job", range(size), self._deadline.share(0.8))
                self._add_job_outcomes(outcomes)
                self.report.complete &= len(outcomes) == size
        yield Step.RESULTS
        self._share_exit_status(exchange, plan["present"])

    def _merge(self, reports: dict[int, Json]) -> Json:
        """Merges the ranks' reports and returns the plan. A leader is a host's first rank."""
        report = self.report
        records = {rank: one["hosts"][0] for rank, one in reports.items()}
        report.findings = [Finding(**each) for one in reports.values() for each in one["findings"]]
        report.differences = advice.differences(records)
        report.findings += map(advice.on_difference, report.differences)
        hosts: dict[tuple[str, ...], Json] = {}
        for rank, record in records.items():
            identity = (record["id"], record["name"])
            hosts.setdefault(identity, record | {"ranks": []})["ranks"].append(rank)
        report.hosts = list(hosts.values())
        if missing := set(range(report.world_size)) - set(reports):
            text = f"{name_ranks(missing)} did not come"
            report.findings.append(Finding("error", text, advice.START_ALL_RANKS))
        leaders = [host["ranks"][0] for host in report.hosts]
        return {"present": list(reports), "leaders": leaders, "run_job": report.ok}

    def _test_network(self, exchange: Exchange, leaders: list[int]) -> None:
        rank, deadline = self._launch.rank, self._deadline.share(0.5)
        exchange.post("endpoints", network_test.listen(self._host["interfaces"]))
        endpoints = exchange.collect("endpoints", network_test.targets_of(rank, leaders), deadline)
        own_addresses = {one["address"] for one in self._host["interfaces"]}
        paths = network_test.probe(rank, endpoints, own_addresses, deadline.share(0.5))
        exchange.post("paths", paths)
        if rank == 0:
            posted = exchange.collect("paths", leaders, deadline)
            self.report.paths = [path for some in posted.values() for path in some]
            self.report.findings += advice.on_paths(self.report.paths)
            self.report.complete &= len(posted) == len(leaders)

    def _share_exit_status(self, exchange: Exchange, present: list[int]) -> None:
        errors = [asdict(one) for one in self.report.findings if one.severity == "error"]
        errors = exchange.broadcast("verdict", errors[:1], self._deadline)
        with contextlib.suppress(RuntimeError):  # Rank 0 may have exited already.
            exchange.post("leaving", True)
        grace = self._deadline.share(0.5, _GRACE_SECONDS)
        if self._launch.rank == 0:
            exchange.collect("leaving", present, grace)  # This process may host the store.
            return
        self.report.findings = [Finding(**one) for one in errors]
        self.report.should_print = False
        if errors:
            time.sleep(grace.left())
