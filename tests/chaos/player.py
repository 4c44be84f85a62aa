"""One rank's part in a plan. It writes down what happens to it, and judges nothing."""

import json
import os
import random
import signal
import sys
import threading
import time
from datetime import timedelta

import torch.distributed as dist

import ucc_safe
from ucc_safe import _registration

from . import calls
from .plan import INIT, Step

SIGNALS = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP, "crash": signal.SIGSEGV}
PROBE = Step("all_reduce", 0, count=300)


class Injected(Exception):
    pass


def note(folder, rank, event, **details):
    line = json.dumps({"rank": rank, "event": event, "time": time.monotonic(), **details})
    with open(folder / "journal", "a") as journal:
        journal.write(line + "\n")


class Player:
    def __init__(self, plan, rank, folder):
        self.plan, self.rank, self.folder = plan, rank, folder
        self.timeout = timedelta(seconds=plan.timeout)
        self.groups = []
        self.turn_to(INIT)
        self.timer = None

    def turn_to(self, number):
        """It makes, or waits for, this step from now on."""
        self.step, self.since = number, time.monotonic()

    def note(self, event, **details):
        note(self.folder, self.rank, event, **details)

    def note_error(self, event, error):
        details = {"kind": type(error).__name__, "ranks": error.ranks, "message": str(error)}
        self.note(event, step=self.step, since=self.since, **details)

    def play(self, store):
        """Ends as a script would, and returns its exit status."""
        try:
            self.live(store)
        except Injected:
            sys.excepthook(*sys.exc_info())
            return self.exit(1)
        except SystemExit:
            return self.exit(1)  # While it is being handled, as in a child of multiprocessing.
        return self.exit(0)

    def exit(self, status):
        if self.timer:
            self.timer.join()
        _registration.at_exit()
        self.note("exit")
        return status

    def live(self, store):
        try:
            self.run_program(store)
        except ucc_safe.Error as error:
            self.note_error("error", error)
            time.sleep(self.stall())
            if self.plan.shrinks:
                self.recover()
            self.leave()
        else:
            self.note("finished")
            self.reach(len(self.plan.steps))
            self.leave()

    def leave(self):
        # Some leave it to the exit handler, unless others need to hear why they left.
        if dist.is_initialized() and (sys.exc_info()[1] or (self.plan.seed + self.rank) % 4):
            dist.destroy_process_group()

    def run_program(self, store):
        plan = self.plan
        self.reach(INIT)
        dist.init_process_group(
            "ucc_safe", store=store, rank=self.rank, world_size=plan.size, timeout=self.timeout
        )
        self.groups.append(dist.group.WORLD)
        if plan.fault.step != INIT:
            dist.barrier()
        pending = []
        for number in range(len(plan.steps)):
            self.reach(number)
            step = plan.step_of(self.rank, number)
            members = plan.groups[step.group]
            if step.kind == "new_group":
                self.groups.append(dist.new_group(list(members), self.timeout))
            elif self.rank in members:
                finish = self.start(step, number)
                pending.append((number, finish)) if step.is_async else finish()
            self.finish_all_but(3, pending)
        self.finish_all_but(0, pending)
        self.turn_to(len(plan.steps))
        if plan.shrinks:
            self.call_until_error()

    def start(self, step, number):
        group, fault = self.groups[step.group], self.plan.fault
        if (self.plan.variant, fault.step) != ("write", number):
            return calls.start(step, number, group)
        written = self.folder / "written"  # The call cannot end before the others have made it.
        if self.rank == fault.rank:
            return calls.start(step, number, group, lambda x: (x.add_(1), written.touch()))
        while not written.exists():
            time.sleep(0.002)
        return calls.start(step, number, group)

    def finish_all_but(self, count, pending):
        while len(pending) > count:
            number, finish = pending.pop(0)
            self.turn_to(number)
            finish()

    def call_until_error(self):
        while True:
            calls.start(PROBE, 0, dist.group.WORLD)()
            time.sleep(0.01)

    def recover(self):
        second = self.plan.second
        if second and second.rank == self.rank:
            self.arm(second)
        members = list(range(self.plan.size))
        while True:
            try:
                members = [members[former] for former in ucc_safe.shrink()]
            except ucc_safe.Error as error:
                self.note_error("refused", error)
                return
            self.note("shrunk", members=members, new_rank=dist.get_rank())
            try:
                if second and second.rank in members:
                    self.call_until_error()
                for number, kind in enumerate(["all_gather", "ring", "all_reduce"]):
                    calls.start(Step(kind, 0, count=5000), number, dist.group.WORLD)()
                self.note("recovered", members=members)
                return
            except ucc_safe.Error as error:
                error.ranks = [members[rank] for rank in error.ranks]
                self.note_error("later error", error)

    def stall(self):
        """Stands for the scheduler of a busy machine."""
        return self.plan.jitter * 0.01 ** random.random() * (random.random() < 0.3)

    def reach(self, number):
        time.sleep(self.stall())
        self.turn_to(number)
        fault = self.plan.fault
        if (fault.rank, fault.step) != (self.rank, number) or fault.kind == "none":
            return
        if fault.kind in ("exception", "mismatch"):
            self.strike(fault.kind)
        else:
            self.arm(fault)

    def arm(self, fault):
        self.timer = threading.Timer(fault.delay + self.stall(), self.strike, [fault.kind])
        self.timer.start()

    def strike(self, kind):
        self.note("cut wanted" if kind == "partition" else "fault", kind=kind)
        if kind in SIGNALS:
            os.kill(os.getpid(), SIGNALS[kind])
        elif kind == "abort":
            self.groups[0].abort()
        elif kind == "exception" and self.plan.variant:
            sys.exit("the dice said so")
        elif kind == "exception":
            raise Injected("the dice said so")
