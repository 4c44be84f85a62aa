"""ucc_safe.elastic, without a launcher. Random faults are in test_elastic_chaos.py."""

import collections
import faulthandler
import fractions
import gc
import io
import mmap
import os
import pickle
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint.state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

import ucc_safe
from elastic_training import check_weights, learn, make_model, make_optimizer, make_state, train
from mishaps import die, footprint, wait_until
from ranks import check_sum
from ucc_safe import elastic

IMPATIENT = {"UCC_SAFE_PEER_TIMEOUT": "1.5"}


def enter(me, members):
    """The first ranks make a job, and the others join it after a fault. Returns their store."""
    store = dist.FileStore(str(me.folder / "newcomers"), -1)
    if me.rank < members:
        me.init(world_size=members)
    else:
        wait_until((me.folder / "fault").exists)
        ucc_safe.join(store)
    return store


@pytest.mark.parametrize(
    ("victim", "number"), [(0, signal.SIGKILL), (1, signal.SIGSTOP), (2, signal.SIGSEGV)]
)
def test_training_through_a_loss_and_a_newcomer_is_exact(run, engine, victim, number):
    def body(me):
        faulthandler.disable()  # pytest's, which would print the crash.
        state, steps = make_state(), []

        def is_done(state):
            steps.append(state.step)
            if me.rank == victim and state.step == 4:
                die(me, number)
            return state.step > 8 and dist.get_world_size() == 3

        elastic.run(train, enter(me, 3))(state, is_done)
        check_weights(state.model.state_dict(), state.step)
        assert me.rank == 3 or len(steps) - len(set(steps)) <= 2  # One step is begun twice.

    run(body, 4, engine=engine, env=IMPATIENT, init=False, dies=[victim])


def test_survivors_a_commit_apart_go_on_from_the_later(run):
    def body(me):
        @elastic.run
        def count(state):
            if dist.get_world_size() == 3:
                if me.rank == 1:
                    state.seen.append("one")
                    state.total += 1
                    state.extra = {"of": torch.ones(2, dtype=torch.bfloat16)}
                    state.commit()
                state.seen.append("uncommitted")
                state.total += 10
                state.uncommitted = True
                me.meet()
                die(me) if me.rank == 2 else dist.barrier()

        total = torch.tensor(float(me.rank))
        count(state := elastic.State(seen=[me.rank], total=total))
        assert state.seen == [0, "one"] and state.total is total and total == 1
        assert state.extra["of"].tolist() == [1, 1] and not hasattr(state, "uncommitted")

    run(body, 3, dies=[2])


@pytest.mark.parametrize("ending", ["raises", "leaves"])
def test_an_error_of_the_program_ends_the_loop_on_all_ranks(run, ending):
    def body(me):
        calls = []

        @elastic.run
        def fail(state):
            calls.append(None)
            if me.rank == 1:
                raise KeyError("a bug")
            dist.barrier()

        with pytest.raises(KeyError if me.rank == 1 else ucc_safe.PeerError) as caught:
            fail(elastic.State())
        if me.rank == 1 and ending == "raises":
            sys.excepthook(caught.type, caught.value, caught.tb)
        elif me.rank == 1:
            dist.destroy_process_group()
        assert len(calls) == 1 and (ending == "leaves" or "a bug" in str(caught.value))

    run(body, 3)


def test_an_error_of_a_gpu_is_a_loss(run):
    def body(me):
        @elastic.run
        def count(state):
            if me.rank == 1:
                sys.excepthook(RuntimeError, torch.AcceleratorError("CUDA error"), None)
                die(me)
            dist.barrier()
            return dist.get_world_size()

        assert count(elastic.State()) == 2

    run(body, 3, dies=[1])


def test_a_mismatch_is_not_retried(run):
    def body(me):
        with pytest.raises(ucc_safe.MismatchError):
            elastic.run(lambda _: dist.all_reduce(torch.ones(1 + me.rank)))(elastic.State())

    run(body)


def test_a_newcomer_does_not_go_on_from_its_own_weights(run):
    def body(me):
        store = dist.FileStore(str(me.folder / "newcomers"), -1)
        if me.rank == 0:
            me.init(world_size=1)
            ucc_safe.grow(store, wait_for=1)
            die(me)
        ucc_safe.join(store)
        with pytest.raises(ucc_safe.Error, match="every rank that had the state is lost"):
            elastic.run(train, store)(make_state(), lambda _: True)

    run(body, init=False, dies=[0])


def test_a_newcomer_in_another_function_is_an_error(run):
    def body(me):
        with pytest.raises(ucc_safe.MismatchError, match="another function"):
            elastic.run(train if me.rank else learn)(elastic.State())

    run(body)


def test_state_that_would_run_code_is_not_loaded(run):
    def body(me):
        with pytest.raises(pickle.UnpicklingError, match="Weights only"):
            elastic.run(lambda _: None)(elastic.State(path=Path("a")))

    run(body)


def test_bad_arguments(run, tmp_path):
    def body(me):
        with pytest.raises(ValueError, match="'commit' cannot be"):
            elastic.State(commit=1)
        with pytest.raises(TypeError, match="first argument must be"):
            elastic.run(train)({})
        model = fully_shard(make_model(), mesh=init_device_mesh("cpu", (2,)))
        with pytest.raises(TypeError, match="ShardedState"):
            elastic.State(model=model).commit()
        with pytest.raises(ValueError, match=r"call state.load\(\)"):
            elastic.ShardedState(tmp_path).commit()

    run(body)


@pytest.mark.parametrize(("victim", "at_step", "resumed"), [(0, 5, 4), (2, 1, 0)])
def test_fsdp2_waits_for_the_replacement_and_reloads(run, tmp_path, victim, at_step, resumed):
    def body(me):
        starts = []

        def train_sharded(state):
            model = fully_shard(
                make_model(), mesh=init_device_mesh("cpu", (dist.get_world_size(),))
            )
            optimizer, scheduler = make_optimizer(model)
            state.load(model=model, optimizer=optimizer, scheduler=scheduler)
            starts.append((state.step, dist.get_world_size()))
            while state.step < 8:
                if me.rank == victim and state.step == at_step:
                    die(me)
                learn(model, state, dist.get_rank(), dist.get_world_size())
                state.history.append(state.step)
                if state.step % 2 == 0:
                    state.commit()
            return {name: one.full_tensor() for name, one in model.state_dict().items()}

        state = elastic.ShardedState(tmp_path / "checkpoints", step=0, history=[])
        check_weights(elastic.run(train_sharded, enter(me, 3))(state), 8)
        assert starts[-1] == (resumed, 3) and len(starts) == (1 if me.rank == 3 else 2)
        assert state.history == list(range(1, 9))

    run(body, 4, init=False, dies=[victim])
    assert [path.name[:9] for path in (tmp_path / "checkpoints").iterdir()] == ["commit-4-"]


@pytest.mark.parametrize("count", [8, pytest.param(100, marks=pytest.mark.slow)])
def test_a_survivor_does_not_grow_with_replacements(run, engine, count):
    """Run it with -s for the figures of docs/recovery.md."""

    def serve_two_steps(me):
        def work(state):
            last = state.step + 2
            train(state, lambda state: state.step == last)
            die(me)

        store = dist.FileStore(str(me.folder / "newcomers"), -1)
        ucc_safe.join(store)
        elastic.run(work, store)(make_state())

    def body(me):
        gc.freeze()  # Or each collection would copy the pages that the fork shares.
        if me.rank == 2:
            for _ in range(count):
                if (pid := os.fork()) == 0:
                    serve_two_steps(me)
                assert os.waitpid(pid, 0)[1] == signal.SIGKILL
            return None
        footprints, store = [], enter(me, 2)

        def work(state):
            if dist.get_world_size() == 3:
                footprints.append(footprint())
                train(state, lambda _: False)
            elif len(footprints) < count:
                while True:
                    time.sleep(0.01)
                    state.commit()

        elastic.run(work, store)(make_state())
        return footprints

    footprints = torch.tensor(
        run(body, 3, engine=engine, init=False, limit=30 + 2 * count).values[0]
    )
    growth = footprints[-3:].median(0).values - footprints[2:5].median(0).values
    print(f"\n{engine}: MB, descriptors and threads after the 4th and last:", footprints[[3, -1]])
    # The network engines may still be releasing the last failed groups, on threads of their own.
    limits = [5, 2, 2] if engine == "shm" else [25, 24, 16]
    assert (growth <= torch.tensor(limits)).all(), footprints


class WithExtraState(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.seen = torch.zeros(1)

    def get_extra_state(self):
        return self.seen

    def set_extra_state(self, state):
        self.seen = state


def test_a_failed_step_leaves_nothing_behind(run):
    def body(me):
        flat, weight = torch.zeros(4), torch.nn.Parameter(torch.ones(1))
        view, scaler = flat[:2], torch.amp.GradScaler("cpu")
        optimizer = torch.optim.SGD([weight], 0.1)

        @ucc_safe.elastic.run
        def train(state):
            while state.step < 4:
                assert weight.grad is None
                state.module.seen += 1
                view.add_(1)
                scaler.scale(weight.sum()).backward()
                scaler.unscale_(optimizer)
                if (me.rank, state.step) == (1, 2):
                    die(me)
                check_sum()
                scaler.update()
                weight.grad, state.step = None, state.step + 1
                state.commit()
            return state.module.seen.item(), flat.tolist()

        items = {"flat": flat, "weight": weight, "scaler": scaler, "module": WithExtraState()}
        return train(ucc_safe.elastic.State(**items, step=0))

    assert run(body, dies=[1]).values[0] == (4, [4, 4, 0, 0])


def test_items_that_a_newcomer_could_not_get_are_refused_at_the_commit(run):
    def body(me):
        state = ucc_safe.elastic.State()
        state.recent = collections.deque()
        with pytest.raises(pickle.UnpicklingError):
            state.commit()
        state.recent = torch.nn.Linear(1, 1)
        with pytest.raises(ValueError, match=r"state\.recent has a state_dict"):
            state.commit()

    run(body, 1)


def test_a_sharded_state_reloads_with_a_parameter_that_had_no_gradient(run, tmp_path):
    def body(me):
        def make():
            model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
            optimizer = torch.optim.Adam(model.parameters())
            state = ucc_safe.elastic.ShardedState(tmp_path / "checkpoints")
            state.load(model=model, optimizer=optimizer)
            return state

        state = make()
        state.model[0](torch.ones(2)).sum().backward()
        state.optimizer.step()
        state.commit()
        again = make()
        saved, loaded = (one.optimizer.state[one.model[0].bias] for one in (state, again))
        torch.testing.assert_close(loaded, saved)

    run(body, 1)


@pytest.mark.parametrize("kind", ["own commit", "newcomer", "checkpoint"])
def test_a_rollback_writes_only_to_the_tensors_that_were_committed(run, tmp_path, kind):
    def body(me):
        data, total = torch.arange(8.0), torch.zeros(())

        def fibonacci(state):
            if kind == "checkpoint":
                state.load()
            while kind == "newcomer" and dist.get_world_size() < 2:
                state.commit()
            while state.step < 8:
                assert state.same is state.cur
                new = state.prev + state.cur
                state.prev, state.last = state.cur, data[state.step]
                state.total += state.last
                with torch.inference_mode():
                    state.score = torch.ones(())
                if (me.rank, state.step) == (1, 4):
                    die(me)
                dist.all_reduce(new, dist.ReduceOp.AVG)
                state.cur = state.same = new
                state.step += 1
                state.commit()

        one = torch.ones(())
        items = {"prev": torch.zeros(()), "cur": one, "same": one}
        items |= {"last": data[0], "total": total, "step": 0}
        is_sharded = kind == "checkpoint"
        state = elastic.ShardedState(tmp_path, **items) if is_sharded else elastic.State(**items)
        store = enter(me, 2)
        elastic.run(fibonacci, store if kind == "newcomer" else None)(state)
        assert state.cur == 34 and data.tolist() == list(range(8))
        assert state.total is total and total == 28

    run(body, 3 if kind == "newcomer" else 2, init=False, dies=[1])


@pytest.mark.filterwarnings("ignore:The given buffer is not writable")
def test_a_rollback_undoes_assignments(run):
    def body(me):
        model, best, later = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1), torch.zeros(1)
        read_only = torch.frombuffer(mmap.mmap(-1, 4, prot=mmap.PROT_READ), dtype=torch.float32)
        weight = model.weight.item()

        @elastic.run
        def train(state):
            if dist.get_world_size() == 2:
                state.later, state.batch, state.wide = later, read_only, torch.ones(1).expand(2)
                state.commit()
                state.later += 1
                state.best, state.later = state.model, None
                die(me) if me.rank else dist.barrier()

        train(state := elastic.State(model=model, best=best))
        assert state.best is best and model.weight.item() == weight
        assert state.later is later and later == 0 and state.batch is read_only

    run(body, dies=[1])


@pytest.mark.parametrize("sign", ["calls", "counter"])
def test_ranks_that_committed_at_different_steps_resume_from_one(run, sign):
    def body(me):
        @elastic.run
        def count(state):
            if dist.get_world_size() == 2:
                return int(state.step)
            for step in range(1, 5):
                dist.barrier() if sign == "calls" else me.meet()
                state.step += 1
                if step == 1 + me.rank:
                    state.commit()
            me.meet()
            return die(me) if me.rank == 2 else dist.barrier()

        return count(elastic.State(step=torch.zeros(()) if sign == "calls" else 0))

    assert run(body, 3, dies=[2]).values == [1, 1, None]


@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_commit_names_the_item_that_has_gained_a_refused_value(run, tmp_path, is_sharded):
    def body(me):
        def make():
            if not is_sharded:
                return elastic.State(history=[])
            (state := elastic.ShardedState(tmp_path, history=[])).load()
            return state

        state = make()
        state.history.append({"loss": torch.ones(1)})
        state.commit()
        for refused in (fractions.Fraction(1, 3), frozenset(), lambda: 0):
            state.history[0]["loss"] = refused
            with pytest.raises(pickle.UnpicklingError, match=r"state\.history could not"):
                state.commit()
        assert not is_sharded or make().history == [{"loss": 1}]

    run(body, 1)


def test_an_error_that_all_ranks_raise_leaves_the_group_usable(run):
    def body(me):
        @elastic.run
        def stop(state):
            time.sleep(1.5 * me.rank)
            raise StopIteration

        with pytest.raises(StopIteration):
            stop(elastic.State())
        check_sum()

    run(body)


def test_a_peer_error_without_a_loss_is_not_retried(run):
    def body(me):
        world = dist.group.WORLD

        @elastic.run
        def leave(state):
            pair = dist.new_group([0, 1])
            if me.rank == 1:
                dist.destroy_process_group(pair)
            dist.barrier(pair if me.rank == 0 else None)

        culprit = 1 if me.rank == 0 else 0
        with pytest.raises(ucc_safe.PeerError, match=rf"rank {culprit} .*left the") as caught:
            leave(elastic.State())
        assert dist.group.WORLD is world and caught.value.ranks == [culprit]
        if me.rank == 0:
            dist.destroy_process_group()

    run(body, 3)


@pytest.mark.parametrize("hidden", ["return", "commit", "sharded commit"])
def test_a_hidden_call_is_not_paired_with_a_call_of_the_program(run, tmp_path, hidden):
    def body(me):
        is_sharded = hidden == "sharded commit"

        def train(state):
            if is_sharded:
                state.load()
            if me.rank == 1:
                with pytest.raises(ucc_safe.MismatchError):
                    if is_sharded:
                        dist.broadcast(torch.tensor(0), 0)
                    else:
                        dist.all_reduce(
                            torch.ones(1) if hidden == "return" else torch.tensor([0, 0])
                        )
            elif hidden != "return":
                state.commit()

        state = elastic.ShardedState(tmp_path) if is_sharded else elastic.State()
        with pytest.raises(ucc_safe.MismatchError):
            elastic.run(train, dist.HashStore())(state)

    run(body)


def test_a_sharded_commit_before_the_first_step_changes_nothing(run, tmp_path):
    def body(me):
        def weights_after(folder, commits):
            model = fully_shard(make_model(), mesh=init_device_mesh("cpu", (2,)))
            optimizer, scheduler = make_optimizer(model)
            state = elastic.ShardedState(folder, step=0)
            state.load(model=model, optimizer=optimizer, scheduler=scheduler)
            if commits:
                state.commit()
            assert not optimizer.state
            learn(model, state, me.rank, 2)
            return {name: one.full_tensor() for name, one in model.state_dict().items()}

        check_weights(weights_after(tmp_path, commits=True), 1)
        check_weights(weights_after(tmp_path, commits=False), 1)

    run(body)


def test_sharded_items(run, tmp_path):
    def body(me):
        mesh = init_device_mesh("cpu", (2,))

        def make():
            a, b = (fully_shard(torch.nn.Linear(2, 2), mesh=mesh) for _ in range(2))
            scale = torch.nn.Parameter(torch.ones(()))
            optimizer = torch.optim.Adam([*a.parameters(), *b.parameters(), scale], foreach=False)
            zeros = distribute_tensor(torch.zeros(4), mesh, [Shard(0)])
            state = elastic.ShardedState(tmp_path)
            state.load(a=a, b=b, scale=scale, optimizer=optimizer, ema=zeros, rebound=zeros)
            assert state.ema is zeros and state.scale is scale
            return state

        state = make()
        (state.b(state.a(torch.ones(2))).sum() * state.scale).backward()
        state.optimizer.step()
        state.ema.to_local().add_(me.rank)
        state.rebound = state.ema + 1
        state.commit()
        again = make()
        assert again.ema.full_tensor().tolist() == [0, 0, 1, 1] and again.scale == state.scale
        assert again.rebound.full_tensor().tolist() == [1, 1, 2, 2]
        saved, loaded = (one.optimizer.state[one.b.bias]["exp_avg"] for one in (state, again))
        assert loaded.to_local().equal(saved.to_local()) and len(again.optimizer.state) == 5
        for unloadable in ([state.ema], state.ema):
            state.late = unloadable
            with pytest.raises(TypeError, match=r"state\.late has shards.*load\(\)"):
                state.commit()

    run(body)


def test_a_checkpoint_that_does_not_describe_its_tensors_loads(run, tmp_path):
    def body(me):
        torch.save(
            {"total": torch.ones(1), "later": torch.ones(1), "step": 3}, file := io.BytesIO()
        )
        folder = tmp_path / "commit-1-00000000"
        torch.distributed.checkpoint.save({"_values": file.getvalue()}, checkpoint_id=folder)
        total = torch.zeros(1)
        (state := elastic.ShardedState(tmp_path, total=total, step=0)).load()
        assert state.total is total and (total, state.later, state.step) == (1, 1, 3)

    run(body, 1)
