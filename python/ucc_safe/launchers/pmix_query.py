"""A script that prints the host of rank 0, as the launcher's PMIx server knows it."""

import ctypes
import os
import sys
from pathlib import Path

_PMIX_STRING = 3


class _Proc(ctypes.Structure):
    _fields_ = (("namespace", ctypes.c_char * 256), ("rank", ctypes.c_uint32))


class _Value(ctypes.Structure):
    _fields_ = (("type", ctypes.c_uint16), ("string", ctypes.c_char_p))


def _load() -> ctypes.CDLL:
    name = "libpmix.so.2"
    own_copy = Path(os.environ.get("OMPI_LIBDIR_LOC", "/"), name)
    try:
        return ctypes.CDLL(str(own_copy) if own_copy.exists() else name)
    except OSError as error:
        sys.exit(str(error))


def main() -> None:
    pmix = _load()
    no_options = (None, ctypes.c_size_t(0))
    proc, value = _Proc(), ctypes.POINTER(_Value)()
    if status := pmix.PMIx_Init(ctypes.byref(proc), *no_options):
        sys.exit(f"PMIx_Init returned {status}")
    proc.rank = 0
    status = pmix.PMIx_Get(ctypes.byref(proc), b"pmix.hname", *no_options, ctypes.byref(value))
    host = value[0].string if status == 0 and value[0].type == _PMIX_STRING else None
    pmix.PMIx_Finalize(*no_options)
    if not host:
        sys.exit(f"PMIx_Get returned {status} and no name")
    print(host.decode())


if __name__ == "__main__":
    main()
