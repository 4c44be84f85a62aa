"""Kills one rank of a DDP job on this host's CPUs, and measures what that costs.

It compares `ucc-safe run --max-replacements` with torchrun restarting Gloo from a checkpoint.
"""

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from runner.flags import Parser, at_least

LAUNCHERS = {
    "replace": ["ucc_safe", "run", "--max-replacements=1"],
    "restart": ["torch.distributed.run", "--max-restarts=1"],
}
WIDTH = 512  # So that a layer's weights take 1 MiB.


def work(flags: argparse.Namespace) -> None:
    """One rank. It appends what it does to the file `events`."""
    import torch
    import torch.distributed as dist

    import ucc_safe
    from ucc_safe import elastic

    folder = Path(flags.folder)
    events = os.open(folder / "events", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(flags.layers)))
    optimizer = torch.optim.Adam(model.parameters())
    state = elastic.State(model=model, optimizer=optimizer, step=0)

    def note(event: str) -> None:
        fields = [event, time.monotonic(), dist.get_rank(), dist.get_world_size(), state.step]
        os.write(events, f"{json.dumps(fields)}\n".encode())

    def train(state: elastic.State) -> None:
        wrapper = torch.nn.parallel.DistributedDataParallel(model)
        is_after_kill = (folder / "killed").exists()
        dist.barrier()
        while True:
            note("again" if is_after_kill else "step")
            if is_after_kill and dist.get_world_size() == flags.ranks:
                return
            optimizer.zero_grad()
            loss = wrapper(torch.randn(8, WIDTH)).square().mean()
            if (dist.get_rank(), state.step, is_after_kill) == (0, flags.kill_at, False):
                (folder / "killed").touch()
                note("kill")
                os.kill(os.getpid(), signal.SIGKILL)
            loss.backward()
            optimizer.step()
            state.step += 1
            if flags.worker == "replace":
                dist.barrier()  # Or the commit's time would include waiting for the others.
                note("commit")
                state.commit()
                note("committed")
            elif state.step % flags.checkpoint_every == 0 and dist.get_rank() == 0:
                torch.save(
                    [model.state_dict(), optimizer.state_dict(), state.step], folder / "last"
                )

    if flags.worker == "replace":
        ucc_safe.init()
        elastic.run(train)(state)
    else:
        store = f"file://{folder}/store{os.environ['TORCHELASTIC_RESTART_COUNT']}"
        rank = int(os.environ["RANK"])
        dist.init_process_group("gloo", store, rank=rank, world_size=flags.ranks)
        if (folder / "last").exists():
            weights, moments, state.step = torch.load(folder / "last")
            model.load_state_dict(weights)
            optimizer.load_state_dict(moments)
        train(state)
    dist.destroy_process_group()


def measure(way: str, ranks: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        launcher = [sys.executable, "-m", *LAUNCHERS[way], "--standalone", "--local-addr=127.0.0.1"]
        script = [__file__, *sys.argv[1:], f"--worker={way}", f"--folder={folder}"]
        done = subprocess.run(
            [*launcher, f"--nproc-per-node={ranks}", *script],
            env=os.environ | {"TMPDIR": folder, "GLOO_SOCKET_IFNAME": "lo"},
            capture_output=True,
            text=True,
        )
        if done.returncode:
            sys.exit(f"{done.stderr}\nrecovery.py: the job failed")
        events = [json.loads(line) for line in Path(folder, "events").read_text().splitlines()]
    return summarize(events, ranks)


def summarize(events: list[list[Any]], ranks: int) -> dict[str, float]:
    _, killed, _, _, last_step = next(one for one in events if one[0] == "kill")
    again = [one for one in events if one[0] == "again"]
    # The moment at which the last rank begins the first step after the kill.
    _, resumed, _, _, first_step = max(
        (one for one in again if one[3:] == again[0][3:]), key=lambda one: one[1]
    )
    before = [one for one in events if one[1] < killed and one[2] == 0]
    begun, ended = (
        [one[1] for one in before if one[0] == name] for name in ("commit", "committed")
    )
    commits = [end - start for start, end in zip(begun, ended, strict=True)]
    return {
        "computing again (s)": resumed - killed,
        "all ranks again (s)": max(one[1] for one in again if one[3] == ranks) - killed,
        "steps done again": last_step + 1 - first_step,
        "commit (ms)": 1000 * statistics.median(commits) if commits else float("nan"),
    }


def main() -> None:
    parser = Parser(description=__doc__)
    add = parser.add_argument
    add("--ranks", type=at_least(2), default=3, metavar="N", help="of the job (3)")
    add("--layers", type=at_least(1), default=8, metavar="N", help="each 3 MiB with Adam's (8)")
    add("--checkpoint-every", type=at_least(1), default=20, metavar="N", help="steps (20)")
    add("--kill-at", type=at_least(1), default=29, metavar="STEP", help="when rank 0 dies (29)")
    add("--rounds", type=at_least(1), default=3, metavar="N", help="jobs of each kind (3)")
    add("--worker", choices=LAUNCHERS, help=argparse.SUPPRESS)
    add("--folder", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.worker:
        return work(flags)
    rounds = [{way: measure(way, flags.ranks) for way in LAUNCHERS} for _ in range(flags.rounds)]
    print(f"{'median (least to most)':24}" + "".join(f"{way:>26}" for way in LAUNCHERS))
    for name in rounds[0]["replace"]:
        columns = ([one[way][name] for one in rounds] for way in LAUNCHERS)
        cells = (
            f"{statistics.median(one):.3g} ({min(one):.3g} to {max(one):.3g})" for one in columns
        )
        print(f"{name:24}" + "".join(f"{'' if 'nan' in cell else cell:>26}" for cell in cells))
    return None


if __name__ == "__main__":
    main()
