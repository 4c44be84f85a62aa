"""Groups whose members others choose: torchft's, and torch's own `reconfigure`."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from mishaps import die, expect, later, mark
from ranks import check_sum
from ucc_safe import AbortedError, PeerError


def test_torchft_goes_on_without_a_rank_and_with_a_new_one(run):
    pytest.importorskip("torchft")
    from ucc_safe.torchft import ProcessGroupUCCSafe

    def body(me):
        if me.rank == 0:
            store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
            (me.folder / "port").write_text(str(store.port))
        me.meet()
        address, group = f"127.0.0.1:{(me.folder / 'port').read_text()}", ProcessGroupUCCSafe()

        def total():
            group.allreduce([x := torch.tensor([me.rank + 1])], dist.AllreduceOptions()).wait()
            return x.item()

        for quorum, members in enumerate([[0, 1], [0], [2, 0]]):
            if me.rank in members:
                group.configure(f"{address}/{quorum}", "", members.index(me.rank), len(members))
                assert total() == sum(members) + len(members)
            if quorum == 0:
                assert group.errored() is None
                me.meet()
                if me.rank == 1:
                    die(me)
                elif me.rank == 0:
                    expect(me, PeerError, [1], total)
                    assert "rank 1" in str(group.errored())

    run(body, 3, init=False, dies=[1])


@pytest.mark.skipif(not hasattr(dist, "_reconfigure"), reason="needs torch 2.14")
def test_reconfigure_after_a_kill(run):
    def total(me):
        dist.all_reduce(x := torch.tensor([me.rank + 1]))
        return x.item()

    def body(me):
        me.init(enable_reconfigure=True)
        with pytest.raises(RuntimeError, match="no members until"):
            check_sum()
        (me.folder / f"handle{me.rank}").write_text(dist._get_reconfigure_handle())
        me.meet()
        handles = [(me.folder / f"handle{rank}").read_text() for rank in range(3)]
        with pytest.raises(ValueError, match="must include this rank's"):
            dist._reconfigure(1, ["another"])
        dist._reconfigure(1, handles).wait()
        assert total(me) == 6
        me.meet()
        if me.rank == 0:
            die(me)
        expect(me, PeerError, [0], lambda: total(me))
        with pytest.raises(RuntimeError, match="already used"):
            dist._reconfigure(1, handles[1:])
        dist._reconfigure(2, handles[:0:-1], timeout=timedelta(seconds=20)).wait()
        assert (dist.get_rank(), dist.get_world_size(), total(me)) == (2 - me.rank, 2, 5)
        dist.broadcast(x := torch.tensor([me.rank]), 0)
        dist.all_gather_into_tensor(both := torch.zeros(2), torch.tensor([float(me.rank)]))
        assert (x.item(), both.tolist()) == (2, [2, 1])
        dist._reconfigure(3, set(handles[1:])).wait()
        assert total(me) == 5
        dist.destroy_process_group()

    run(body, 3, init=False, dies=[0])


@pytest.mark.skipif(not hasattr(dist, "_reconfigure"), reason="needs torch 2.14")
def test_abort_ends_a_reconfigure_and_not_the_next(run):
    def body(me):
        me.init(enable_reconfigure=True)
        own = dist._get_reconfigure_handle()
        mark(me)
        later(0.3, dist.group.WORLD.abort)
        expect(me, AbortedError, [1], lambda: dist._reconfigure(1, ["absent", own]))
        dist._reconfigure(2, [own]).wait()
        check_sum()

    run(body, 1, init=False)


@pytest.mark.skipif(not hasattr(dist, "_reconfigure"), reason="needs torch 2.14")
def test_abort_ends_the_calls_that_a_reconfigure_waits_for(run):
    def body(me):
        me.init(enable_reconfigure=True)
        (me.folder / f"handle{me.rank}").write_text(dist._get_reconfigure_handle())
        me.meet()
        handles = [(me.folder / f"handle{rank}").read_text() for rank in range(2)]
        dist._reconfigure(1, handles).wait()
        if me.rank == 0:
            unmatched = dist.all_reduce(torch.ones(1), async_op=True)
            mark(me)
            later(0.3, dist.group.WORLD.abort)
            expect(me, AbortedError, [0], lambda: dist._reconfigure(2, [*handles, "absent"]))
            assert "rank 0 aborted the group" in expect(me, AbortedError, [0], unmatched.wait)
            with pytest.raises(RuntimeError, match="no members until"):
                dist.all_gather([torch.ones(1), torch.ones(1)], torch.ones(1))
        me.meet()

    run(body, 2, init=False)
