"""`ucc-safe top`: shows a whole job, through any one of its processes."""

import json
import shutil
import sys
import time

from .client import NoJob, read_view
from .prometheus import metrics
from .screen import draw

__all__ = ["NoJob", "show"]

_REFRESH_SECONDS = 1
_HOME_AND_CLEAR = "\x1b[H\x1b[J"


def show(pid: int, form: str) -> None:
    """`form` is "screen", "json" or "prometheus". On a terminal, a screen is kept up to date."""
    view = read_view(pid)
    if form != "screen":
        print(json.dumps(view) if form == "json" else metrics(view))
    elif not sys.stdout.isatty():
        print(draw(view, *shutil.get_terminal_size((120, 24))))
    else:
        while True:
            print(_HOME_AND_CLEAR + draw(view, *shutil.get_terminal_size()), flush=True)
            time.sleep(_REFRESH_SECONDS)
            view = read_view(pid)
