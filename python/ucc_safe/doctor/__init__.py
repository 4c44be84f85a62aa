"""Says whether a job would run here, and what to do if it would not.

This process loads neither torch nor native code. All that can crash or hang runs in a child, which
keeps notes, so there is a report within the time limit whatever happens.
"""

from __future__ import annotations

from ..launchers import detect, mpich
from .child import Child, Deadline, Notebook
from .examination import Examination, Stage, findings_when_stopped
from .report import Finding, Report
from .screen import render

__all__ = ["DEFAULT_LIMIT", "Report", "examine", "render"]

DEFAULT_LIMIT = 30.0
_SPARE_SECONDS = 2.0  # For starting Python and for printing.


def examine(limit: float = DEFAULT_LIMIT) -> Report:
    """Examines this host, or under a launcher all hosts of the job, within `limit` seconds."""
    try:
        launch = detect()
    except ValueError as error:
        remedy = "Correct the launcher's variables, or unset them to examine this host alone."
        return Report("unknown", 0, findings=[Finding("error", str(error), remedy)])
    if launch.launcher == "mpich":
        mpich.finalize_at_exit()  # For the child, which asks the launcher.
    deadline = Deadline.after(limit - _SPARE_SECONDS)
    with Notebook() as notes:
        examination = Examination(launch, deadline, notes)
        examination.enter(Stage.TORCH)
        with Child(examination.run, deadline) as child:
            ending = child.wait()
        stage, fields = notes.last()
    report = Report.from_dict(fields)
    if ending.trouble:
        report.findings += findings_when_stopped(Stage(stage), ending, launch.rank)
        report.complete, report.speaks = False, True
    return report
