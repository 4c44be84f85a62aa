"""The steps of an examination, in order. It runs in a child, and notes how far it has got."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterable
from dataclasses import asdict, replace
from enum import Enum
from typing import TYPE_CHECKING

from .. import _native
from ..launchers import Launch
from ..wording import name_ranks
from . import advice, facts, survey
from .child import Child, Deadline, Ending, Notebook, describe
from .report import Finding, Json, Report

if TYPE_CHECKING:
    from .meeting import Meeting

# Launchers end all ranks when one fails, so the others let rank 0 print first.
_COURTESY_SECONDS = 1.0
_REINSTALL = "Reinstall ucc_safe with `pip install --force-reinstall --no-deps --no-cache-dir`."
_BRING_THE_RANKS = (
    "Start the doctor on every rank, and check that all hosts reach the store's address and port "
    "(MASTER_ADDR and MASTER_PORT). If ranks are only slow to start, use a longer --limit."
)


class Stage(str, Enum):
    TORCH = "importing torch"
    EXTENSION = "loading the extension"
    HOST = "examining this host"
    MEETING = "meeting the other ranks"
    NETWORK = "probing the network"
    JOB = "running the trial job"
    VERDICT = "collecting the results"


def findings_when_stopped(stage: Stage, ending: Ending, rank: int) -> list[Finding]:
    """A failure counts as an error only in a step that every job takes too."""
    text = f"the doctor stopped while {stage.value}: {ending.trouble}"
    if stage is Stage.MEETING:
        return [Finding("error", text, _BRING_THE_RANKS, [rank])]
    remedy = {
        Stage.TORCH: "Install a torch that this Python can import.",
        Stage.EXTENSION: _REINSTALL,
        Stage.JOB: "Run the job with UCC_SAFE_REPORT_DIR set, and then `ucc-safe explain`.",
    }.get(stage)
    if ending.timed_out or remedy is None:
        return [Finding("warning", text, advice.MORE_TIME, [rank])]
    return [Finding("error", text, remedy, [rank])]


class Examination:
    def __init__(self, launch: Launch, deadline: Deadline, notes: Notebook) -> None:
        self._launch, self._deadline, self._notes = launch, deadline, notes
        self._host: Json = facts.system() | {"ranks": [launch.rank]}
        self._report = Report(launch.launcher, launch.world_size, [self._host])

    def enter(self, stage: Stage) -> None:
        self._notes.write([stage.value, asdict(self._report)])

    def run(self) -> None:
        import torch

        torch.set_num_threads(1)  # A pool of threads would not survive the forks.
        self._host["software"]["torch"] = {"version": torch.__version__, "path": torch.__path__[0]}
        self.enter(Stage.EXTENSION)
        loaded = self._load_extension()
        self.enter(Stage.HOST)
        self._examine_host(loaded)
        if self._launch.world_size > 1:
            self._examine_launch()
        self.enter(Stage.VERDICT)

    def _add(self, findings: Iterable[Finding], rank: int | None = None) -> None:
        ranks = [self._launch.rank if rank is None else rank]
        self._report.findings += [replace(one, ranks=ranks) for one in findings]

    def _load_extension(self) -> bool:
        try:
            self._host["build"] = _native.build_info()
            self._host["instruction_set"] = _native.load().instruction_set()
        except ImportError as error:
            problem, found, command = str(error).partition(". Rebuild it")
            self._add([Finding("error", problem, f"Rebuild it{command}" if found else _REINSTALL)])
            return False
        self._host["interfaces"] = facts.interfaces()
        try:
            self._host["settings"] = facts.settings()
        except ValueError as error:
            self._add([Finding("error", str(error), "Correct that setting, or unset it.")])
        return True

    def _examine_host(self, loaded: bool) -> None:
        alone = self._launch.world_size == 1
        deadline = self._deadline.share(0.9 if alone else 0.4)
        with Child(facts.gpus, deadline.share(0.5)) as child:
            if loaded and facts.has_ucc(self._host):
                self._describe_ucc(deadline.share(0.5))
            gpus = child.wait()
        self._host["gpus"] = gpus.value or []
        if gpus.trouble:
            text = f"cannot list the GPUs: {gpus.trouble}"
            self._add([Finding("warning", text, "Check the driver, as with `nvidia-smi`.")])
        self._add(advice.on_host(self._host, self._launch.world_size))
        self.enter(Stage.HOST)
        if self._report.ok and self._launch.local_rank == 0:
            self._try_engines(alone, deadline)

    def _describe_ucc(self, deadline: Deadline) -> None:
        with Child(facts.ucc, deadline) as child:
            ucc = child.wait()
        if ucc.trouble:
            remedy = f"Check UCX_* and UCC_* variables. If a library is missing: {_REINSTALL}"
            self._add([Finding("warning", f"UCC does not start: {ucc.trouble}", remedy)])
        else:
            self._host["software"] |= ucc.value["software"]
            self._host["transports"] = ucc.value["transports"]

    def _try_engines(self, alone: bool, deadline: Deadline) -> None:
        from . import trial

        engines = trial.engines_to_try(self._host) + ([trial.AS_SET] if alone else [])
        self._host["engines"] = outcomes = trial.try_engines(engines, self._host, deadline)
        self._report.job = job = outcomes.pop(trial.AS_SET, None)
        if job:
            self._judge_job({self._launch.rank: job})
        for engine, outcome in outcomes.items():
            if not job or outcome["error"] != job["error"]:
                self._add(advice.on_engine(engine, outcome))

    def _judge_job(self, outcomes: dict[int, Json]) -> None:
        for rank, outcome in outcomes.items():
            self._add(advice.on_job(outcome), rank)
            if outcome["result"] != "passed":
                self._report.job = outcome
            if outcome["result"] == "unfinished":
                self._report.complete = False

    def _examine_launch(self) -> None:
        from . import meeting, trial

        self.enter(Stage.MEETING)
        rank, size = self._launch.rank, self._launch.world_size
        arrivals = self._deadline.share(0.6)
        try:
            others = meeting.Meeting(self._launch, arrivals)
        except (ValueError, RuntimeError, OSError) as error:
            text = f"cannot meet the other ranks: {describe(error)}"
            self._add([Finding("error", text, _BRING_THE_RANKS)])
            return
        others.post("host", asdict(self._report))
        if rank == 0:
            others.post("plan", self._make_plan(others.collect("host", range(size), arrivals)))
        plan = others.hear("plan", self._deadline)

        self.enter(Stage.NETWORK)
        self._survey(others, plan["speakers"])
        if plan["run_job"]:
            self.enter(Stage.JOB)
            device = trial.device_for_job(self._host, self._launch.local_rank)
            deadline = self._deadline.share(0.8)
            self._report.job = trial.take_part(others.store, rank, size, deadline, device)
            others.post("job", self._report.job)
            self.enter(Stage.VERDICT)
            if rank == 0:
                outcomes = others.collect("job", range(size), self._deadline.share(0.8))
                self._judge_job(outcomes)
                self._report.complete &= len(outcomes) == size
        self._share_verdict(others, plan["present"])

    def _make_plan(self, posts: dict[int, Json]) -> Json:
        """On rank 0, merges the ranks' reports. The first rank of each host speaks for it."""
        report = self._report
        reports = {rank: Report.from_dict(post) for rank, post in posts.items()}
        records = {rank: one.hosts[0] for rank, one in reports.items()}
        report.findings = [finding for one in reports.values() for finding in one.findings]
        report.differences = advice.differences(records)
        report.findings += map(advice.on_difference, report.differences)
        hosts: dict[tuple[str, ...], Json] = {}
        for rank, record in records.items():
            identity = (record["id"], record["name"])
            hosts.setdefault(identity, record | {"ranks": []})["ranks"].append(rank)
        report.hosts = list(hosts.values())
        if missing := set(range(report.world_size)) - set(posts):
            text = f"{name_ranks(missing)} did not come"
            report.findings.append(Finding("error", text, _BRING_THE_RANKS))
        speakers = [host["ranks"][0] for host in report.hosts]
        return {"present": list(posts), "speakers": speakers, "run_job": report.ok}

    def _survey(self, others: Meeting, speakers: list[int]) -> None:
        rank, deadline = self._launch.rank, self._deadline.share(0.5)
        if len(speakers) > 1 and rank in speakers:
            others.post("doors", survey.listen(self._host["interfaces"]))
            posted = others.collect("doors", survey.targets_of(rank, speakers), deadline)
            doors = [door | {"to": target} for target, some in posted.items() for door in some]
            own = {one["address"] for one in self._host["interfaces"]}
            results = survey.probe(doors, own, deadline.share(0.5))
            paths = [
                {"from": rank} | {key: door[key] for key in ("to", "interface", "address")} | result
                for door, result in zip(doors, results, strict=True)
            ]
            others.post("paths", paths)
        if rank == 0:
            if len(speakers) > 1:
                posted = others.collect("paths", speakers, deadline)
                self._report.paths = [path for some in posted.values() for path in some]
                self._report.findings += advice.on_paths(self._report.paths)
                self._report.complete &= len(posted) == len(speakers)
            others.post("go-ahead", True)
        others.hear("go-ahead", self._deadline)  # The job's traffic would spoil the measurements.

    def _share_verdict(self, others: Meeting, present: list[int]) -> None:
        """Gives every rank the same exit status."""
        self.enter(Stage.VERDICT)
        if self._launch.rank == 0:
            errors = [one for one in self._report.findings if one.severity == "error"]
            others.post("verdict", list(map(asdict, errors[:1])))
            others.post("leaving", True)
            # The store may live in this process.
            others.collect("leaving", present, self._deadline.share(0.5, _COURTESY_SECONDS))
            return
        self._report.findings = [Finding(**one) for one in others.hear("verdict", self._deadline)]
        self._report.speaks = False
        with contextlib.suppress(RuntimeError):  # Rank 0 may not have waited.
            others.post("leaving", True)
        if not self._report.ok:
            time.sleep(self._deadline.share(0.5, _COURTESY_SECONDS).left())
