"""Makes the name known to torch. Every `import torch` runs this: it is cheap and never raises."""

import os
import sys
import weakref
from collections.abc import Callable
from typing import Any

NAME = "ucc_safe"

_registered = False

# Set with the first group. It runs as an early finalizer, and so after the user's own finalizers
# and exit handlers.
at_exit: Callable[[], None] | None = None


def register() -> None:
    """The entry point."""
    global _registered
    import torch.distributed as dist

    if _registered or not dist.is_available():
        return
    _registered = True
    try:
        from ucc_safe import _compat

        dist.Backend.register_backend(  # type: ignore[no-untyped-call, unused-ignore]
            NAME, _create, extended_api=True, devices=["cpu", "cuda", "xpu"]
        )
        _compat.fix_default_backend_type(NAME)
        _compat.extend_set_pg_timeout(NAME)
        weakref.finalize(register, lambda: at_exit and at_exit())
    except Exception as error:
        print(f"ucc_safe cannot register with this torch: {error!r}", file=sys.stderr)


def register_if_torch_will_not() -> None:
    """For `import ucc_safe`, which need not pay for importing torch if that will call us."""
    if "torch" in sys.modules or os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") != "1":
        register()


def _create(options: Any, pg_options: object) -> object:
    global at_exit
    from ucc_safe import _backend, _endings

    _endings.install()
    at_exit = _endings.at_exit
    return _backend.create(options, pg_options)
