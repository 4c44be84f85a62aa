"""What the search for deadlocks needs to know about the program. It uses torch's private API."""

import sys
import threading

from torch.distributed import distributed_c10d

from ucc_safe import _compat, _frames, _native


def find_other_actor(blocked: list[int]) -> str:
    """Says what could make a call while these threads are blocked, or returns "" if nothing could.

    The answer continues "rank 2 ...".
    """
    names = {
        thread.ident: thread.name
        for thread in threading.enumerate()
        if not isinstance(thread, threading._DummyThread)  # It may have ended long ago.
    }
    if others := (names.keys() | sys._current_frames().keys()) - {*blocked, threading.get_ident()}:
        listed = sorted({names.get(thread, "unnamed") for thread in others})
        return _frames.printable(f"has other threads ({', '.join(listed[:3])})")
    # These run Python callbacks on threads that Python does not know of meanwhile.
    rpc = sys.modules.get("torch.distributed.rpc.api")
    if rpc and rpc._is_current_rpc_agent_set():
        return "serves RPCs"
    for group in list(distributed_c10d._world.pg_map):
        backends = _compat.backends_of(group)
        if not backends or not all(isinstance(one, _native.load().Backend) for one in backends):
            return "has a group on another backend, whose futures may run callbacks"
    return ""
