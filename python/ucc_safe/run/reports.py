"""Turns the reports that a job's ranks have left into its verdict."""

import tempfile
from pathlib import Path

from ucc_safe import explain


class Reports:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._ignored: set[Path] = set()

    def ignore_those_so_far(self) -> None:
        """They come from an earlier job, or from a failure that this one has recovered from."""
        self._ignored = self._all()

    def latest(self) -> list[Path]:
        return sorted(self._all() - self._ignored)

    def verdict(self, summary: str) -> str:
        """`summary` is torchrun's, which alone tells how a rank without a report has ended."""
        reports = self.latest()
        where = f"The ranks' reports are in {self._folder}.\n" if reports else ""
        with tempfile.NamedTemporaryFile("w", suffix=".log", errors="replace") as log:
            print(summary, file=log, flush=True)
            try:
                return where + explain.explain([*reports, Path(log.name)]).text
            except explain.InputError as error:
                return f"{where}The cause is unknown: {error}"

    def _all(self) -> set[Path]:
        return set(self._folder.glob("rank-*.json"))
