"""What torch's own tools, and calls that were made for Gloo and NCCL, get from us."""

import json
import pickle
import subprocess
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import allow_inflight_collective_as_graph_input_ctx

import ucc_safe
from mishaps import wait_until
from ranks import check_sum

SUCCESS, TIMEOUT, COMM_ERROR = range(3)


def load_dump(path):
    wait_until(lambda: path.exists() and path.read_bytes().endswith(pickle.STOP))
    return pickle.loads(path.read_bytes())


def test_torchfrtrace_names_the_rank_that_made_no_call(run, tmp_path):
    (dumps := tmp_path / "dumps").mkdir()

    def body(me):
        dist.all_gather_into_tensor(torch.empty(12), torch.ones(4))
        dist.reduce_scatter_tensor(torch.empty(4), torch.ones(12))
        dist.all_reduce(torch.ones(5), async_op=True).get_future_result().wait()
        dist.group.WORLD.set_timeout(timedelta(seconds=0.5))
        if me.rank != 1:
            with pytest.raises(ucc_safe.CollectiveTimeoutError):
                dist.all_reduce(torch.ones(7))
        return load_dump(dumps / f"trace_{me.rank}")["entries"]

    entries = run(body, 3, env={"TORCH_FR_DUMP_TEMP_FILE": f"{dumps}/trace_"}).values
    assert [len(one) for one in entries] == [4, 3, 4]
    assert [entry["input_sizes"] for entry in entries[0]] == [[[4]], [[12]], [[5]], [[7]]]
    assert [entry["retired"] for entry in entries[0]] == [True, True, True, False]
    assert entries[0][2]["input_dtypes"] == ["Float"] and entries[0][2]["state"] == "completed"
    pytest.importorskip("tabulate")
    analyzer = [sys.executable, "-m", "torch.distributed.flight_recorder.fr_trace", dumps]
    verdict = subprocess.run(analyzer, capture_output=True, text=True, check=True)
    assert "missing ranks: {1}" in verdict.stdout + verdict.stderr


@pytest.mark.parametrize("env", [{}, {"TORCH_FR_BUFFER_SIZE": "0"}])
def test_no_dump_without_a_failure_or_when_it_is_turned_off(run, tmp_path, env):
    def body(me):
        check_sum()
        if env:
            with pytest.raises(ucc_safe.MismatchError):
                dist.all_reduce(torch.ones(4 + me.rank))
        dist.destroy_process_group()
        me.meet()

    run(body, env=env | {"TORCH_FR_DUMP_TEMP_FILE": f"{tmp_path}/trace_"})
    assert not list(tmp_path.glob("trace_*"))


def test_the_profiler_has_each_calls_sizes_and_group_once(run):
    def body(me):
        pair = dist.new_group([0, 2], group_desc="ends")
        with torch.profiler.profile(record_shapes=True) as profile:
            dist.all_reduce(torch.ones(1234), async_op=True).wait()
            if me.rank != 1:
                dist.all_gather_into_tensor(torch.empty(6), torch.ones(3), pair)
        profile.export_chrome_trace(str(path := me.folder / f"trace{me.rank}.json"))
        events = json.loads(path.read_text())["traceEvents"]
        keys = "Collective name", "In msg nelems", "Out msg nelems", "Process Group Description"
        calls = [one["args"] for one in events if one.get("name") == "record_param_comms"]
        return [[call[key] for key in keys] for call in calls]

    expected = [["allreduce", 1234, 1234, "default_pg"], ["all_gather", 3, 6, "ends"]]
    assert run(body, 3).values[2] == expected


def test_the_result_future_says_how_a_call_ended(run):
    def body(me):
        def result(count, group=None):
            work = dist.all_reduce(torch.ones(count), group=group, async_op=True)
            return work.get_future_result().wait()

        hasty = dist.new_group()
        hasty.set_timeout(timedelta(seconds=0.3))
        assert (result(100_000), result(1), result(2 + me.rank)) == (SUCCESS, SUCCESS, COMM_ERROR)
        assert me.rank == 1 or result(1, hasty) == TIMEOUT

    run(body)


def test_monitored_barrier_names_all_who_are_missing(run):
    def body(me):
        dist.monitored_barrier()
        if me.rank == 0:
            with pytest.raises(ucc_safe.CollectiveTimeoutError, match="Ranks 1, 2 failed to pass"):
                dist.monitored_barrier(timeout=timedelta(seconds=0.3), wait_all_ranks=True)

    run(body, 3)


def test_a_sharded_tensor_is_gathered_without_a_gpu(run):
    def body(me):
        from torch.distributed._shard import sharded_tensor
        from torch.distributed._shard.sharding_spec import ChunkShardingSpec

        dist.new_group([0])
        sharded = sharded_tensor.ones(ChunkShardingSpec(0, ["rank:0/cpu", "rank:1/cpu"]), 4, 4)
        sharded.gather(0, whole := torch.zeros(4, 4) if me.rank == 0 else None)
        assert whole is None or whole.eq(1).all()

    run(body, env={"CUDA_VISIBLE_DEVICES": ""})


def test_waited_calls_leave_torchs_registry_and_are_counted(run):
    def body(me):
        with allow_inflight_collective_as_graph_input_ctx():
            for _ in range(3):
                dist.all_reduce(torch.ones(4), async_op=True).wait()
            assert torch._C._distributed_c10d._get_work_registry_size() == 0
        assert dist.group.WORLD._get_sequence_number_for_group() == 3

    run(body)


@pytest.mark.skipif(torch.__version__ < "2.15", reason="torch records other backends from 2.15")
def test_torchs_own_recorder_has_our_calls(run):
    def body(me):
        def states():
            dump = torch._C._distributed_c10d._dump_fr_trace(True, False, backend="ucc_safe")
            return [entry["state"] for entry in pickle.loads(dump)["entries"]]

        check_sum()
        dist.all_reduce(torch.ones(100_000), async_op=True).wait()
        dist.irecv(torch.ones(1), 1 - me.rank)
        wait_until(lambda: states() == ["completed", "completed", "scheduled"])

    run(body)


@pytest.mark.skipif(torch.__version__ < "2.14", reason="abort hooks start in torch 2.14")
def test_abort_hooks_run_on_a_rank_that_has_no_call_pending(run):
    def body(me):
        heard, other = [], dist.new_group()
        dist.group.WORLD.register_abort_hook(6, lambda: 1 / 0)
        dist.group.WORLD.register_abort_hook(7, lambda: heard.append(other.shutdown()))
        me.meet()
        if me.rank == 0:
            dist.group.WORLD.abort()
        wait_until(lambda: heard)

    run(body)
