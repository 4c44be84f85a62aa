"""Direct calls of CUDA and NCCL, for the tests of the simulation."""

import ctypes
import time
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

import torch
import torch.distributed as dist

api = ctypes.CDLL(None)

FLOAT32, SUM = 7, 0
UNHANDLED_CUDA_ERROR, SYSTEM_ERROR, INVALID_USAGE, REMOTE_ERROR, IN_PROGRESS = 1, 2, 5, 6, 7
INVALID_VALUE, INVALID_CONTEXT, ASSERT = 1, 201, 710
WAIT_GEQ, WAIT_EQ = 0, 1


class UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_char * 128),)


class Config(ctypes.Structure):
    _fields_ = (("header", ctypes.c_char * 16), ("blocking", c_int), ("others", c_int * 3))


def handle(stream=None):
    return c_void_p((stream or torch.cuda.current_stream()).cuda_stream)


def stays_busy(stream=None):
    time.sleep(0.1)
    return not (stream or torch.cuda.current_stream()).query()


def driver_call(name):
    function = c_void_p()
    api.cudaGetDriverEntryPointByVersion(name.encode(), byref(function), 12000, c_uint64(), None)
    return ctypes.CFUNCTYPE(c_int)(function.value)


def start_communicator(me, blocking=True, gpu=None):
    torch.cuda.set_device(me.rank if gpu is None else gpu)
    if me.rank == 0:
        api.ncclGetUniqueId(byref(name := UniqueId()))
        (me.folder / "id").write_bytes(name.internal)
    me.meet()
    communicator, name = c_void_p(), UniqueId((me.folder / "id").read_bytes())
    config = byref(Config(blocking=blocking))
    result = api.ncclCommInitRankConfig(byref(communicator), me.size, name, me.rank, config)
    return communicator, result


def async_error(communicator):
    api.ncclCommGetAsyncError(communicator, byref(state := c_int()))
    return state.value


def all_reduce(communicator, x):
    address, count = c_void_p(x.data_ptr()), c_size_t(len(x))
    return api.ncclAllReduce(address, address, count, FLOAT32, SUM, communicator, handle())


def message(communicator, x, sender, me):
    """Sends or receives, between ranks 0 and 1."""
    call = api.ncclSend if me.rank == sender else api.ncclRecv
    address, count = c_void_p(x.data_ptr()), c_size_t(len(x))
    return call(address, count, FLOAT32, 1 - me.rank, communicator, handle())


def ones(count=4):
    return torch.ones(count, device="cuda")


def connected(me, **options):
    """A communicator that has made its first collective, so that the next does not block."""
    communicator, _ = start_communicator(me, **options)
    assert all_reduce(communicator, x := ones()) == 0
    assert x.tolist() == [me.size] * 4
    me.meet()
    return communicator


def start_torch_nccl(me):
    torch.cuda.set_device(me.rank)
    store = f"file://{me.folder}/store"
    dist.init_process_group("nccl", store, rank=me.rank, world_size=me.size)
