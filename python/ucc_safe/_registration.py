"""Registers the backend. Every `import torch` runs this, so it must be cheap and never raise."""

import os
import sys
import weakref
from typing import Any

NAME = "ucc_safe"

_registered = False


def register() -> None:
    """The entry point that torch calls."""
    global _registered
    import torch.distributed as dist

    if _registered or not dist.is_available():
        return
    _registered = True
    try:
        from ucc_safe import _compat

        dist.Backend.register_backend(  # type: ignore[no-untyped-call, unused-ignore]
            NAME, _create, extended_api=True, devices=_compat.DEVICE_TYPES
        )
        _compat.wrap_group_creation(NAME)
        _compat.accept_any_backend(NAME)
        _compat.end_coalescing_on_error(NAME)
        # Finalizers run newest first, so this runs after the user's finalizers and exit handlers.
        weakref.finalize(register, at_exit)
    except Exception as error:
        print(f"ucc_safe cannot register with this torch: {error!r}", file=sys.stderr)


def register_if_torch_will_not() -> None:
    """Called by `import ucc_safe`. Avoids importing torch if torch will call register() later."""
    if "torch" in sys.modules or os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") != "1":
        register()


def at_exit() -> None:
    if hooks := sys.modules.get("ucc_safe._exit_hooks"):  # Otherwise no group was ever made.
        hooks.at_exit()


def _create(options: Any, pg_options: object) -> object:
    from ucc_safe import _backend

    return _backend.create(options, pg_options)
