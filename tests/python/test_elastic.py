"""ucc_safe.elastic, without a launcher. Random faults are in test_elastic_chaos.py."""

import collections
import faulthandler
import gc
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
