"""What the doctor has learnt. docs/clusters.md describes its JSON form."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

FORMAT_VERSION = 1

Json = dict[str, Any]
Severity = Literal["error", "warning", "note"]
_SEVERITIES = ("error", "warning", "note")


@dataclass
class Finding:
    severity: Severity  # Only an error means that a job would fail.
    text: str
    remedy: str
    ranks: list[int] = field(default_factory=list)  # Those that saw it.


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
    speaks: bool = True  # False on the ranks that leave the printing to rank 0.

    @classmethod
    def from_dict(cls, fields: Json) -> Report:
        report = cls(**fields)
        report.findings = [Finding(**one) for one in fields["findings"]]
        return report

    @property
    def ok(self) -> bool:
        return all(finding.severity != "error" for finding in self.findings)

    def distinct_findings(self) -> list[Finding]:
        """Returns the gravest first, and what several ranks found only once."""
        ranks: dict[tuple[Severity, str, str], set[int]] = {}
        for one in self.findings:
            ranks.setdefault((one.severity, one.text, one.remedy), set()).update(one.ranks)
        merged = [Finding(*words, sorted(seen_by)) for words, seen_by in ranks.items()]
        return sorted(merged, key=lambda one: _SEVERITIES.index(one.severity))

    def to_json(self) -> str:
        fields = asdict(self) | {"findings": list(map(asdict, self.distinct_findings()))}
        del fields["speaks"]
        return json.dumps({"version": FORMAT_VERSION, "ok": self.ok, **fields}, indent=2)
