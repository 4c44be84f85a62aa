"""`ucc-safe explain`: finds the first failure in a job's logs, reports and Flight Recorder dumps.

`inputs` reads the files into findings, `verdict` picks the cause and `render` formats it.
"""

from collections.abc import Iterable
from pathlib import Path

from .inputs import gather
from .limits import LIMITS, InputError
from .render import Explanation, render
from .verdict import judge

__all__ = ["LIMITS", "Explanation", "InputError", "explain"]


def explain(paths: Iterable[Path]) -> Explanation:
    """Raises InputError if nothing can be read, or if the input is past a limit."""
    evidence = gather(paths)
    return render(judge(evidence), evidence)
