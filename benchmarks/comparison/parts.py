"""What is compared, and the project's speed targets."""

import importlib
from collections.abc import Callable, Sequence
from functools import partial

import torch

from comparison import tasks
from comparison.model import Column, Comparison, Part, Row, by_size
from runner.cases import COLLECTIVES, Case
from runner.flags import KIB, MIB
from runner.ranks import Job
from runner.targets import LEAST_BANDWIDTH, MOST_ADDED_MICROSECONDS

Sizes = Sequence[int] | None

LIMIT = 300  # seconds for one job
TARGET_SIZES = (8, 64 * KIB, MIB, 16 * MIB, 128 * MIB)
PLOT_SIZES = (8, 128, 4 * KIB, 64 * KIB, 256 * KIB, MIB, 4 * MIB, 16 * MIB, 128 * MIB)


def _targets(*limits: float | None) -> Callable[[Row], float | None]:
    pairs = zip(TARGET_SIZES, limits, strict=True)
    return by_size({size: limit for size, limit in pairs if limit is not None})


def _allreduces(sizes: Sequence[int], ranks: int = 2, dtype: str = "float32") -> list[Case]:
    return [Case.of_size("allreduce", ranks, size, dtype) for size in sizes]


def _column(
    backend: str, cases: list[Case], device: str = "cpu", cores: int | None = None
) -> Column:
    task = partial(tasks.time_calls, backend, list(dict.fromkeys(cases)))
    return Column(backend, [Job(task, cases[0].ranks, device, limit=LIMIT, cores=cores)])


def allreduce(sizes: Sizes) -> Part:
    cases = _allreduces(sizes or PLOT_SIZES)
    backends = ("ucc_safe", "ucc_safe:ucc", "gloo", "mpi", "add")
    return Part(
        "Allreduce of float32, two ranks",
        {backend: _column(backend, cases) for backend in backends},
        [
            Comparison("gloo", "ucc_safe", _targets(25, 20, 15, 4, 3)),
            Comparison("mpi", "ucc_safe", _targets(None, 1, 1.3, 1.3, 2)),
            Comparison("add", "ucc_safe", _targets(None, None, None, 0.6, 0.6)),
            Comparison("gloo", "ucc_safe:ucc", _targets(20, 8, 8, 2.5, 2)),
        ],
    )


def collectives(sizes: Sizes) -> Part:
    sizes = sizes or (8, KIB, 64 * KIB, MIB, 16 * MIB)
    names = [name for name in COLLECTIVES if name != "allreduce"]
    cases = [Case.of_size(name, 2, size) for name in names for size in sizes]
    return Part(
        "The other calls, two ranks",
        {backend: _column(backend, cases) for backend in ("ucc_safe", "gloo", "mpi", "ucxx")},
        [
            Comparison("gloo", "ucc_safe", lambda row: 2 if row.size == MIB else 1),
            Comparison("mpi", "ucc_safe"),
            Comparison("ucxx", "ucc_safe"),
        ],
    )


def dtypes(sizes: Sizes) -> Part:
    def column(backend: str, dtype: str) -> Column:
        return _column(backend, _allreduces(sizes or TARGET_SIZES, dtype=dtype))

    return Part(
        "Allreduce of half types against float32, for the same bytes",
        {
            "float32": column("ucc_safe", "float32"),
            "bfloat16": column("ucc_safe", "bfloat16"),
            "float16": column("ucc_safe", "float16"),
            "float32 on ucc": column("ucc_safe:ucc", "float32"),
            "bfloat16 on ucc": column("ucc_safe:ucc", "bfloat16"),
        },
        [
            Comparison("bfloat16", "float32", lambda _: 1.3, "cost"),
            Comparison("float16", "float32", kind="cost"),
            Comparison("bfloat16 on ucc", "float32 on ucc", lambda _: 2, "cost"),
        ],
    )


def crowded(sizes: Sizes) -> Part:
    cases = _allreduces(sizes or TARGET_SIZES, ranks=4)
    return Part(
        "Allreduce of float32, four ranks on two cores",
        {backend: _column(backend, cases, cores=2) for backend in ("ucc_safe", "gloo")},
        [Comparison("gloo", "ucc_safe", _targets(3, 3, 2, 1.5, 1.5))],
    )


def training(sizes: Sizes) -> Part:
    # Else every rank imports it anew, for its optimizer.
    importlib.import_module("torch._dynamo")
    return Part(
        f"Training a {tasks.LAYERS}-layer transformer on {tasks.TOKENS} tokens a rank, two ranks",
        {
            backend: Column(backend, [Job(partial(tasks.time_training, backend), 2, limit=LIMIT)])
            for backend in ("ucc_safe", "gloo")
        },
        [
            Comparison(
                "gloo", "ucc_safe", lambda row: 1.1 if row.call == tasks.TRAINING_STEP else None
            )
        ],
    )


def checks(sizes: Sizes) -> Part:
    cases = _allreduces(sizes or TARGET_SIZES[:4])
    return Part(
        "The cost of checks: allreduce of float32, two ranks",
        {
            "checked": _column("ucc_safe", cases),
            "unchecked": _column("ucc_safe:unchecked", cases),
            "checked on ucc": _column("ucc_safe:ucc", cases),
            "unchecked on ucc": _column("ucc_safe:ucc:unchecked", cases),
        },
        [
            Comparison("checked", "unchecked", kind="cost"),
            Comparison("checked on ucc", "unchecked on ucc", kind="cost"),
        ],
    )


def scaling(sizes: Sizes) -> Part:
    def column(backend: str) -> Column:
        jobs = [
            Job(
                partial(tasks.time_groups, backend, _allreduces(sizes or (8, MIB), n)),
                n,
                limit=LIMIT,
            )
            for n in (2, 4, 8, 16)
        ]
        return Column(backend, jobs)

    return Part(
        "From 2 to 16 ranks on one host",
        {backend: column(backend) for backend in ("ucc_safe", "gloo")},
        [Comparison("gloo", "ucc_safe")],
    )


def gpu(sizes: Sizes) -> Part:
    ranks = torch.cuda.device_count()
    cases = _allreduces(sizes or PLOT_SIZES, ranks)
    backends = ("ucc_safe", "nccl", "raw_nccl")
    return Part(
        f"Allreduce of float32, {ranks} GPUs",
        {backend: _column(backend, cases, "cuda") for backend in backends},
        [
            Comparison(
                "nccl", "ucc_safe", _targets(None, None, None, LEAST_BANDWIDTH, LEAST_BANDWIDTH)
            ),
            Comparison("ucc_safe", "nccl", by_size({8: MOST_ADDED_MICROSECONDS}), "excess"),
            Comparison("raw_nccl", "ucc_safe"),
        ],
    )
