"""Writes flight-recorder dumps and watchdog lines in NCCL's forms, which need a GPU to come by."""

import json
import pickle

TORCH = "/opt/env/lib/python3.11/site-packages/torch/distributed/distributed_c10d.py"
START_NS = 1_700_000_000 * 10**9


class Recorder:
    """One rank's. `groups` has the ranks of each by name, and "0" is the default one."""

    def __init__(self, rank, groups):
        self.rank, self.entries = rank, []
        self.groups = {name: ranks for name, ranks in groups.items() if rank in ranks}
        self.counts = {name: {"collective": 0, "p2p": 0, "op": 0} for name in self.groups}

    def call(self, name="all_reduce", size=(4,), *, group="0", line=10, state="completed", **more):
        """`joins` makes it a further part of the call before it."""
        counts = self.counts[group]
        is_p2p = more.get("is_p2p", name.startswith(("send", "recv")))
        counts["p2p" if is_p2p else "collective"] += not more.pop("joins", False)
        counts["op"] += 1
        dtype = more.pop("dtype", "Float")
        entry = {
            "record_id": len(self.entries),
            "pg_id": list(self.groups).index(group),
            "process_group": (group, "default_pg" if group == "0" else "undefined"),
            "collective_seq_id": counts["collective"],
            "p2p_seq_id": counts["p2p"],
            "op_id": counts["op"],
            "is_p2p": is_p2p,
            "profiling_name": f"nccl:{name}",
            "time_created_ns": START_NS + 1000 * len(self.entries) + self.rank,
            "input_sizes": [list(size)],
            "output_sizes": [list(more.pop("output", size))],
            "input_dtypes": [dtype],
            "output_dtypes": [dtype],
            "state": state,
            "retired": state == "completed",
            "duration_ms": 0.25,
            "timeout_ms": 600_000,
            "frames": [
                {"name": "all_reduce", "filename": TORCH, "line": 3000},
                {"name": "<module>", "filename": "/job/train.py", "line": line},
            ],
        }
        self.entries.append(entry | more)
        return self

    def calls(self, count, **options):
        for _ in range(count):
            self.call(**options)
        return self

    def document(self, keep=None):
        def status(name):
            own = [each for each in self.entries if each["process_group"][0] == name]
            done = [each for each in own if each["state"] == "completed"]
            return {
                f"last_{key}_collective": calls[-1]["collective_seq_id"] if calls else -1
                for key, calls in {"enqueued": own, "started": own, "completed": done}.items()
            }

        return {
            "version": "2.10",
            "pg_config": {
                name: {"name": name, "desc": "", "ranks": str(list(ranks))}
                for name, ranks in self.groups.items()
            },
            "pg_status": {str(id): status(name) for id, name in enumerate(self.groups)},
            "entries": self.entries[-keep:] if keep else self.entries,
        }


def job(size, steps=3, **subgroups):
    """Recorders that have each finished some all-reduces."""
    groups = {"0": range(size)} | subgroups
    return [Recorder(rank, groups).calls(steps) for rank in range(size)]


def without(entry, *keys):
    return {key: value for key, value in entry.items() if key not in keys}


def as_json(document):
    entries = [without(entry, "frames") for entry in document["entries"]]
    status = {
        id: {key: str(value) for key, value in counts.items()}
        for id, counts in document["pg_status"].items()
    }
    return json.dumps(document | {"entries": entries, "pg_status": status}).encode()


def as_pickle(document, protocol=2):
    return pickle.dumps(document, protocol)


def head(rank, source_line=632):
    return f"[rank{rank}]:[E602 11:17:52.400612945 ProcessGroupNCCL.cpp:{source_line}] "


def tag(member, group="0"):
    return f"[PG ID {group} PG GUID {group}{'(default_pg)' * (group == '0')} Rank {member}] "


def timeout(member, number, operation="ALLREDUCE", counts=(64, 64)):
    sizes = f"NumelIn={counts[0]}, NumelOut={counts[1]}, " if counts else ""
    return (
        f"[Rank {member}] Watchdog caught collective operation timeout: WorkNCCL(SeqNum={number}, "
        f"OpType={operation}, {sizes}Timeout(ms)=600000) ran for 600080 milliseconds."
    )


def stuck(rank, number, *, member=None, group="0", enqueued=None, **call):
    """The lines of a rank whose call has timed out."""
    member = rank if member is None else member
    return [
        head(rank) + timeout(member, number, **call),
        f"{head(rank)}{tag(member, group)} failure detected by watchdog at work sequence id: "
        f"{number} PG status: last enqueued work: {enqueued or number}, "
        f"last completed work: {number - 1}",
    ]


def signalled(rank, enqueued, completed=None):
    return (
        f"{head(rank)}{tag(rank)}Received a dump signal due to a collective timeout from rank 0 "
        f"and we will try our best to dump the debug info. Last enqueued NCCL work: {enqueued}, "
        f"last completed NCCL work: {enqueued if completed is None else completed}.This is most"
    )
