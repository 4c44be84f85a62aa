"""A torch.distributed backend: every call gives the right answer, or soon says which rank failed.

`dist.init_process_group("ucc_safe")` needs no import of this package. Importing it starts no
thread, reads no setting and loads no native code.
"""

import importlib
from typing import TYPE_CHECKING

from ucc_safe import _registration

if TYPE_CHECKING:
    from ucc_safe._status import status
    from ucc_safe.errors import (
        AbortedError,
        BootstrapError,
        CollectiveTimeoutError,
        Error,
        MismatchError,
        PeerError,
    )
    from ucc_safe.growth import grow, join
    from ucc_safe.launchers import init
    from ucc_safe.recovery import shrink
    from ucc_safe.replicas import assert_same

__all__ = [
    "AbortedError",
    "BootstrapError",
    "CollectiveTimeoutError",
    "Error",
    "MismatchError",
    "PeerError",
    "assert_same",
    "grow",
    "init",
    "join",
    "shrink",
    "status",
]

_MODULES = {
    "assert_same": "replicas",
    "grow": "growth",
    "init": "launchers",
    "join": "growth",
    "shrink": "recovery",
    "status": "_status",
}


def __getattr__(name: str) -> object:
    # Imports on first use, because every `import torch` imports this package.
    if name == "elastic":
        return importlib.import_module(f"{__name__}.{name}")
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES.get(name, 'errors')}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


_registration.register_if_torch_will_not()
