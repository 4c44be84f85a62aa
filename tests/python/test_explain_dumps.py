"""`ucc-safe explain` on Flight Recorder dumps."""

import gzip
import json
import os
import pickle

import pytest

from ucc_safe.explain import InputError, explain
from ucc_safe.explain.flight_recorder import load_plain_pickle

GROUPS = {"0": [0, 1, 2, 3], "a": [2, 3], "b": [0, 1]}


def entry(group, number, call="all_reduce", state="scheduled", size=4):
    return {
        "process_group": (group, "description"),
        "collective_seq_id": number,
        "profiling_name": f"nccl:{call}",
        "is_p2p": call.startswith(("send", "recv")),
        "input_sizes": [[size]],
        "state": state,
        "retired": state == "completed",
        "frames": [{"name": "step", "filename": "train.py", "line": 9}],
    }


def dump(rank, entries):
    config = {name: {"ranks": str(ranks)} for name, ranks in GROUPS.items() if rank in ranks}
    entries = [entry("0", 1, state="completed"), *entries]
    return {"version": "2.10", "pg_config": config, "entries": entries}


SECOND = [entry("0", 2)]
CASES = {
    "late": ([SECOND, SECOND, [], SECOND], "Rank 2 kept the others waiting"),
    "no dump": ([SECOND, SECOND, SECOND], "Rank 3 kept the others waiting"),
    "chain": ([SECOND, SECOND, [entry("a", 1)], []], "Rank 3 kept the others waiting"),
    "message": ([SECOND, SECOND, [], [entry("a", 0, "recv 1<-0")]], "Rank 2 kept"),
    "size": ([SECOND, [entry("0", 2, size=5)], SECOND, SECOND], "Rank 1 made a call"),
    "extra call": ([SECOND, [], [], []], "Rank 0 made a call"),
    "deadlock": ([SECOND, SECOND, SECOND, [entry("a", 1)]], "Ranks 2 and 3 kept"),
    "all in one call": ([SECOND] * 4, "The cause cannot be told"),
    "nothing pending": ([[]] * 4, "The cause cannot be told"),
}


@pytest.mark.parametrize(
    "save",
    [pickle.dumps, lambda d: json.dumps(d).encode(), lambda d: gzip.compress(pickle.dumps(d))],
)
@pytest.mark.parametrize(("ranks", "start"), CASES.values(), ids=CASES)
def test_verdict(ranks, start, save, tmp_path):
    for rank, entries in enumerate(ranks):
        (tmp_path / f"nccl_trace_rank_{rank}").write_bytes(save(dump(rank, entries)))
    assert explain([tmp_path]).text.startswith(start)


def test_a_json_dump_is_known_by_its_entries_alone(tmp_path):
    for rank, entries in enumerate([SECOND, SECOND, [], SECOND]):
        long = dump(rank, [entry("0", 1, state="completed")] * 1500 + entries)
        (tmp_path / f"trace_{rank}").write_text(json.dumps(long, sort_keys=True))
    assert explain([tmp_path]).text.startswith("Rank 2 kept the others waiting")


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_plain_data_loads_as_pickle_would(protocol):
    data = [dump(0, SECOND * 300), {"x": [None, True, 1.5, -1, 1 << 62, (), (1,), (1, 2, 3, 4)]}]
    assert load_plain_pickle(pickle.dumps(data, protocol)) == json.loads(json.dumps(data))


def test_a_pickle_runs_no_code(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (tmp_path / "trace_0").write_bytes(pickle.dumps(dump(0, [MakesFolder()])))
    with pytest.raises(InputError, match="more than plain data"):
        explain([tmp_path])
    assert not (tmp_path / "made").exists()


def test_a_dump_needs_its_rank_and_its_end(tmp_path):
    for name, length, reason in [("trace", None, "end in its rank"), ("trace_0", 90, "cut off")]:
        (tmp_path / name).write_bytes(pickle.dumps(dump(0, []))[:length])
        with pytest.raises(InputError, match=reason):
            explain([tmp_path / name])
