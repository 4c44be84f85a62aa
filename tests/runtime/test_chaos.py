"""A few seeds of tests/chaos, and the soak."""

import pytest
import torch
import torch.distributed as dist

from chaos import driver, judge
from chaos.plan import make_plan
from chaos.stage import Evidence
from mishaps import footprint

QUICK = [*range(15), *range(10_000, 10_020)]
ONCE_FAILED = {
    113: "a partition hung new_group in a blocking connect()",
    450: "a partition during the network probe was named only after 25 s",
    1541: "new_group waited out its timeout for a frozen host of the store, in the job or not",
    999: "new_group lost the root cause behind a rank that left",
    1039: "the same, on a file store",
    1035: "a healthy rank 0 was said not to have arrived",
    1182: "a survivor in new_group did not hear that the others were shrinking",
    3229: "a rank that waited for a frozen store was blamed as silent",
    6432: "the judge wanted a MismatchError on a rank outside the group that had one",
    10_136: "a rank that shrank after its store had failed did not say why",
    10_347: "a rank blamed its own engine for resets that only other ranks' links had met",
    15_214: "resets during new_group were blamed on the engine, and not on the ranks cut off",
}


@pytest.mark.parametrize("partitions", [False, True], ids=["one-host faults", "partitions"])
def test_seeds(tmp_path, partitions):
    seeds = [
        seed
        for seed in [*QUICK, *ONCE_FAILED]
        if (make_plan(seed).fault.kind == "partition") == partitions
    ]
    if not all(map(driver.can_run, seeds)):
        pytest.skip("partitions need root, ip and nft")
    results = list(driver.run_seeds(seeds, tmp_path, jobs=6))
    assert len(results) == len(seeds) > 0
    if failed := [str(result) for result in results if result.complaints]:
        pytest.fail("\n".join(failed), pytrace=False)


@pytest.mark.parametrize(
    ("change", "statuses", "complaint"),
    [
        ({}, {}, None),
        ({"time": 0}, {}, "false alarm"),
        ({"time": 60}, {}, "was told after"),
        ({"ranks": [99], "message": "rank 99"}, {}, "misinformed"),
        ({"kind": "CollectiveTimeoutError"}, {}, "misinformed"),
        ({}, {0: None}, "hung"),
        ({}, {0: -11}, "status -11"),
    ],
)
def test_the_judge_objects(change, statuses, complaint):
    plan = next(
        plan
        for plan in map(make_plan, range(1000))
        if (plan.size, plan.fault.kind, plan.fault.rank, plan.shrinks) == (2, "kill", 1, False)
        and plan.fault.step >= 0
    )
    fault = {"rank": 1, "event": "fault", "kind": "kill", "time": 1}
    error = {"rank": 0, "event": "error", "kind": "PeerError", "time": 1.3, "since": 0}
    error |= {"step": 0, "ranks": [1], "message": "rank 1 died"} | change
    found = judge.complaints(plan, Evidence([fault, error], {0: 0, 1: -9} | statuses))
    assert [complaint in one for one in found] == ([True] if complaint else [])


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_soak_of_ten_million_calls(run):
    calls_a_round, laps, rounds_a_lap = 10, 100, 10_000

    def body(me):
        world, peer = dist.group.WORLD, 1 - me.rank
        x, both, message = torch.zeros(8), torch.zeros(16), torch.zeros(8)
        footprints = []
        for _ in range(laps):
            for number in range(rounds_a_lap):
                x.fill_(number + me.rank)
                world.broadcast([x]).wait()
                works = [world.allreduce([x]) for _ in range(2)]
                works[1].get_future().wait()
                for _ in range(calls_a_round - 6):
                    dist.all_reduce(x, dist.ReduceOp.MAX)
                dist.all_to_all_single(both, x.repeat(2))
                sending = world.send([both[:8]], peer, 0)
                world.recv([message], peer, 0).wait()
                sending.wait()
                assert message[0] == 4 * number
            footprints.append(footprint())
            print(len(footprints), *footprints[-1])  # To the rank's log, to show progress.
        return footprints

    for footprints in run(body, 2, limit=3500).values:
        megabytes, descriptors, threads = zip(*footprints[1:], strict=True)
        assert max(megabytes) - megabytes[0] < 2
        assert len(set(descriptors)) == len(set(threads)) == 1
