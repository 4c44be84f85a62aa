"""Calls in a CUDA graph."""

import pytest
import torch
import torch.distributed as dist

import ucc_safe
from gpu import blank, check_sum, data, expect, needs_gpu, own, total
from mishaps import die

pytestmark = needs_gpu


@pytest.mark.parametrize("size", [1, 2])
def test_collectives_are_replayed(on_gpus, size):
    def body(me):
        x, gathered, graph = own(), blank(8 * size), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            dist.all_reduce(x, async_op=True).wait()
            dist.all_gather_into_tensor(gathered, x.mul_(3))
        expect(x, data(me.rank))
        for _ in range(2):
            graph.replay()
        expect(gathered, (9 * size * total()).repeat(size))
        check_sum()
        del graph
        dist.destroy_process_group()

    assert not any("ucc_safe" in output for output in on_gpus(body, size).outputs)


def test_a_batch_of_messages_is_replayed(on_gpus):
    def body(me):
        x, y, peer, graph = own(), blank(), 1 - me.rank, torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            swap = [dist.P2POp(dist.irecv, y, peer), dist.P2POp(dist.isend, x.mul_(2), peer)]
            for work in dist.batch_isend_irecv(swap):
                work.wait()
        for _ in range(2):
            graph.replay()
        expect(y, 4 * data(peer))

    on_gpus(body)


def test_a_captured_recv_knows_its_source(on_gpus):
    def body(me):
        x, graph = own(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            work = dist.irecv(x, 1) if me.rank == 0 else dist.isend(x, 0)
            work.wait()
        graph.replay()
        expect(x, data(1))
        assert me.rank == 1 or work._source_rank() == 1

    on_gpus(body)


def test_what_needs_the_host_is_refused(on_gpus):
    def body(me):
        x, short, fresh = own(), torch.ones(1).short().cuda(), dist.new_group()
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            x.mul_(1)
            for call, reason in [
                (dist.barrier, "it needs the host"),
                (lambda: dist.all_reduce(short), "this call needs the host"),
                (lambda: dist.send(x, 1 - me.rank, tag=1), "has no tag"),
                (lambda: dist.all_reduce(x, group=fresh), "run one collective"),
            ]:
                with pytest.raises(ValueError, match=f"cannot be captured.*{reason}"):
                    call()
        check_sum(fresh)

    on_gpus(body)


def test_ranks_compare_what_they_capture(on_gpus):
    def body(me):
        x = own(8 + me.rank)
        with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(ucc_safe.MismatchError):
            dist.all_reduce(x.mul_(1))

    on_gpus(body)


def test_replay_that_loses_a_rank_leaves_no_garbage(on_gpus):
    def body(me):
        x, graph = own(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            dist.all_reduce(x)
        me.meet()
        if me.rank == 1:
            die(me)
        graph.replay()
        with pytest.raises(RuntimeError, match="device-side assert"):
            x.cpu()
        with pytest.raises(ucc_safe.PeerError, match="rank 1"):
            dist.barrier()

    assert "because a graph" in on_gpus(body, dies=[1]).outputs[0]
