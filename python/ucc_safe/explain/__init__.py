"""`ucc-safe explain`: finds the first failure in a job's reports and logs.

`inputs` finds the files, `reports` and `logs` parse them into findings, `verdict` picks the cause
and `render` formats it.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from .inputs import gather
from .limits import LIMITS, InputError
from .render import render
from .verdict import judge

__all__ = ["LIMITS", "Explanation", "InputError", "explain"]


@dataclass(frozen=True)
class Explanation:
    text: str
    cause_found: bool


def explain(paths: Iterable[Path]) -> Explanation:
    """Raises InputError if nothing can be read, or if the input is past a limit."""
    evidence = gather(paths)
    verdict = judge(evidence.findings)
    return Explanation(render(verdict, evidence), verdict.cause is not None)
