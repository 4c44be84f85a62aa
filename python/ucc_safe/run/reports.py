"""Turns the reports that a job's ranks have left into its verdict."""

import os
import shutil
import tempfile
from pathlib import Path

from ucc_safe import explain


class Reports:
    def __init__(self, log_dir: str | None) -> None:
        self._folder: Path | None = None
        if chosen := os.environ.get("UCC_SAFE_REPORT_DIR"):
            self._folder = Path(chosen).absolute()
        elif log_dir and log_dir != os.devnull:
            self._folder = Path(log_dir, "reports").absolute()
        self._is_temporary = self._folder is None
        self._ignored: set[Path] = set()

    def prepare(self) -> None:
        """Called as workers start. Until then a signal kills the launcher, with no clean-up."""
        self._folder = self._folder or Path(tempfile.mkdtemp(prefix="ucc_safe-reports-"))
        os.environ["UCC_SAFE_REPORT_DIR"] = str(self._folder)
        self.ignore_those_so_far()

    def remove_if_temporary(self) -> None:
        if self._folder and self._is_temporary:
            shutil.rmtree(self._folder, ignore_errors=True)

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
        return set(self._folder.glob("rank-*.json")) if self._folder else set()
