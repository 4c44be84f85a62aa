"""The doctor's report. docs/clusters.md describes its JSON form."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, get_args

FORMAT_VERSION = 1

Json = dict[str, Any]
Severity = Literal["error", "warning", "note"]


@dataclass
class Finding:
    severity: Severity  # Only an error means that a job would fail.
    text: str
    remedy: str
    ranks: list[int] = field(default_factory=list)  # The ranks that saw it.


@dataclass
class Report:
    launcher: str
    world_size: int
    hosts: list[Json] = field(default_factory=list)
    paths: list[Json] = field(default_factory=list)
    differences: list[Json] = field(default_factory=list)
    job: Json | None = None
    findings: list[Finding] = field(default_factory=list)
    complete: bool = True
    should_print: bool = True  # False where rank 0 prints for all.

    @property
    def ok(self) -> bool:
        return all(finding.severity != "error" for finding in self.findings)

    def distinct_findings(self) -> list[Finding]:
        """Merges equal findings of different ranks, and sorts them by severity."""
        ranks: dict[tuple[Severity, str, str], set[int]] = {}
        for one in self.findings:
            ranks.setdefault((one.severity, one.text, one.remedy), set()).update(one.ranks)
        merged = [Finding(*key, sorted(seen_by)) for key, seen_by in ranks.items()]
        return sorted(merged, key=lambda one: get_args(Severity).index(one.severity))

    def to_json(self) -> str:
        fields = asdict(self) | {"findings": list(map(asdict, self.distinct_findings()))}
        del fields["should_print"]
        return json.dumps({"version": FORMAT_VERSION, "ok": self.ok, **fields}, indent=2)
