"""`explain` on dumps in NCCL's forms. tests/peers has the real ones of gloo."""

import gzip
import json
import os
import pickle
import random

from explain_case import ExplainCase
from flight_records import START_NS, as_json, as_pickle, job, signalled, stuck, without

OPEN = {"state": "scheduled"}
GLOO_TIMEOUT = "RuntimeError: Timed out waiting 600000ms for recv operation to complete"


def one_absent(size=4, absent=2):
    ranks = job(size)
    for each in ranks:
        if each.rank != absent:
            each.call(line=20, **OPEN)
    return ranks


def as_gloos(ranks):
    for entry in (entry for each in ranks for entry in each.entries):
        name = entry["profiling_name"].replace("nccl", "gloo")
        entry.update(profiling_name=name, state="scheduled")
    return ranks


class Findings(ExplainCase):
    def test_a_healthy_job_is_cleared_with_what_dumps_cannot_show(self):
        result = self.explain("pass", self.write_dumps(job(4, tp=[0, 1])))
        self.assertEqual(result["compared_calls"], 3)
        self.assertIn("operators", result["not_covered"][0]["message"])

    def test_the_odd_rank_is_blamed_whichever_it_is(self):
        changes = {"operation": {"name": "broadcast"}, "shape": {"size": [5]}}
        for word, change in (changes | {"dtype": {"dtype": "Half"}}).items():
            for odd in 0, 3:
                ranks = job(4)
                for each in ranks:
                    each.call(
                        line=20 + (each.rank == odd), **OPEN, **(change if each.rank == odd else {})
                    )
                    each.call(size=[each.rank], **OPEN)
                finding = self.assert_blames("collective-match", [odd], self.write_dumps(ranks))
                self.assertIn(f"the {word} of call 4 ", finding["message"])
                place = {"rank": odd, "file": "/job/train.py", "line": 21, "function": "<module>"}
                self.assertEqual(finding["where"][0], place)
                self.assertEqual(finding["replay"], "shardsim launch --world 4 train.py")

    def test_an_all_gathers_outputs_are_compared(self):
        for odd, ranks, tie in ([3], [3], False), ([0, 1], [0, 1, 2, 3], True):
            gathers = [
                each.call("all_gather", output=[4, 4 + (each.rank in odd)]) for each in job(4)
            ]
            self.assert_blames("collective-match", ranks, self.write_dumps(gathers), tie=tie)

    def test_nccls_gather_and_scatter_have_the_own_piece_as_input_and_show_the_root(self):
        def dumps(name, roots, sizes=(4, 4, 4)):
            ranks = job(3)
            for each, size in zip(ranks, sizes, strict=True):
                listed = {"output_sizes": [[size]] * 3, "output_dtypes": ["Float"] * 3}
                unlisted = {"output_sizes": [[0]], "output_dtypes": ["UNKNOWN_SCALAR"]}
                each.call(name, [size], **(listed if each.rank in roots else unlisted))
            return self.write_dumps(ranks)

        for name in "gather", "scatter":
            self.explain("pass", dumps(name, [1]))
            self.assert_blames("collective-match", [2], dumps(name, [1], (4, 4, 5)))
            self.assert_blames("collective-match", [0, 1], dumps(name, [0, 1]), tie=True)
            self.assert_blames("collective-match", [], dumps(name, []))

    def test_an_all_to_all_of_lists_is_compared_pair_by_pair(self):
        ranks = job(3)
        for each in ranks:
            sizes = [[8 if each.rank == 1 else 4]] * 3
            each.call("all_to_all", input_sizes=sizes, output_sizes=sizes)
        self.assert_blames("collective-match", [1], self.write_dumps(ranks))

    def test_one_ranks_extra_call_is_blamed_where_the_others_were_last_in_subgroups(self):
        ranks = job(8, low=range(4), high=range(4, 8))
        for each in ranks:
            each.call(group="low" if each.rank < 4 else "high")
        ranks[0].call(**OPEN)
        self.assert_blames("no-deadlock", [0], self.write_dumps(ranks))

    def test_a_tie_is_called_one(self):
        ranks = [each.call(size=[each.rank % 2 + 2], **OPEN) for each in job(4)]
        self.assert_blames("collective-match", [0, 1, 2, 3], self.write_dumps(ranks), tie=True)
        finding = self.assert_blames(
            "no-deadlock", [1], self.write_dumps(one_absent(2, 1)), tie=True
        )
        self.assertIn("unless rank 0 made one too many", finding["message"])
        self.assert_blames("no-deadlock", [1], self.write_dumps(one_absent(4, 1)[:2]), tie=True)

    def test_the_few_are_at_fault_whether_they_are_absent_or_wait(self):
        self.assert_blames("no-deadlock", [2], self.write_dumps(one_absent()))
        ranks = job(4)
        ranks[1].call(**OPEN)
        self.assert_blames("no-deadlock", [1], self.write_dumps(ranks))

    def test_waits_are_followed_across_groups_to_the_rank_that_waits_for_nobody(self):
        ranks = job(6, a=[0, 1], b=[1, 2])
        ranks[1].call(group="b", **OPEN)
        ranks[0].call(group="a", **OPEN)
        for each in ranks[3:]:
            each.call(**OPEN)
        self.assert_blames("no-deadlock", [2], self.write_dumps(ranks))
        waits = self.explain("fail", "dumps")["waits"]
        pairs = sorted((each["waiting"], each["absent"]) for each in waits)
        self.assertEqual(pairs, [([0], [1]), ([1], [2]), ([3, 4, 5], [0, 1, 2])])

    def test_in_a_cycle_the_fewest_are_at_fault(self):
        ranks = job(5, tp=[0, 1, 2])
        for each in ranks:
            each.call(group="tp" if each.rank < 2 else "0", **OPEN)
        self.assertIn(
            "cycle", self.assert_blames("no-deadlock", [2], self.write_dumps(ranks))["message"]
        )

    def test_two_groups_calls_in_different_orders_are_a_cycle(self):
        ranks = job(3, tp=[0, 1, 2])
        for each in ranks:
            for group in ["tp", "0"] if each.rank == 1 else ["0", "tp"]:
                each.call(group=group, **OPEN)
        self.assert_blames("no-deadlock", [1], self.write_dumps(ranks))

    def test_a_skipped_call_is_traced_to_where_the_lines_first_differ(self):
        ranks = job(3)
        for each in ranks:
            each.calls(each.rank != 1, line=30).call(
                line=31, state="completed" if each.rank == 1 else "scheduled"
            )
        message = self.assert_blames("no-deadlock", [1], self.write_dumps(ranks))["message"]
        self.assertRegex(message, r"different lines in .* call 4 .*\nrank 1 at /job/train.py:31")

    def test_an_all_to_alls_totals_are_compared_from_the_format_that_has_them_right(self):
        ranks = [each.call("all_to_all", [each.rank], output=[2 - each.rank]) for each in job(3)]
        self.explain("pass", self.write_dumps(ranks))
        ranks[0].entries[-1]["output_sizes"] = [[1]]
        finding = self.assert_blames("collective-match", [], self.write_dumps(ranks))
        self.assertIn("send 3 elements in all, and expect 2", finding["message"])
        self.explain(
            "pass", self.write_dumps(ranks, lambda each: as_pickle(each | {"version": "2.3"}))
        )

    def test_a_coalesced_call_is_compared_whole_and_ends_with_its_last_entry(self):
        def dumps(odd_size, keep=None):
            ranks = job(3)
            for each in ranks:
                each.call(**OPEN).call(size=[odd_size if each.rank == 1 else 7], joins=True, **OPEN)
                each.call("coalesced", joins=True).calls(2)
            self.write_dumps(ranks)
            (self.folder / "dumps/trace_0").write_bytes(as_pickle(ranks[0].document(keep)))
            return "dumps"

        self.explain("pass", dumps(7))
        self.explain("pass", dumps(7, keep=4))
        self.assert_blames("collective-match", [1], dumps(8))

    def test_sends_and_receives_lead_along_a_pipeline(self):
        ranks = job(8, pp=[1, 3, 5, 7])
        for member in 0, 1, 2:
            ranks[2 * member + 1].call(f"send {member}->{member + 1}", group="pp")
        for member in 1, 2, 3:
            each = ranks[2 * member + 1]
            each.call(f"recv {member}<-{member - 1}", group="pp", **OPEN)
            each.call("coalesced", group="pp", is_p2p=True, joins=True)
        self.explain("pass", self.write_dumps(ranks))
        for each in ranks[3::2]:
            member = each.rank // 2
            each.call(f"recv {member}<-{member - 1}", group="pp", **OPEN)
            each.call("coalesced", group="pp", is_p2p=True, joins=True, **OPEN)
        finding = self.assert_blames("no-deadlock", [1], self.write_dumps(ranks))
        self.assertIn("recv of float32[4] from rank 1 in", finding["message"])

    def test_finished_sends_and_receives_are_compared_too(self):
        for change in {"size": [8]}, {"dtype": "Half"}, {}:
            ranks = job(2)
            ranks[0].call("send 0->1").call("send 0->1")
            ranks[1].call("recv 1<-0", **change)
            if change:
                self.assert_blames("collective-match", [0, 1], self.write_dumps(ranks), tie=True)
        self.assert_unchecked("2 sends to rank 1, which made 1 receive", self.write_dumps(ranks))

    def test_a_log_stands_in_for_a_missing_dump(self):
        dumps = self.write_dumps([each for each in one_absent() if each.rank != 2])
        self.assert_blames(
            "no-deadlock", [2], dumps, self.write_log([*stuck(0, 4), signalled(2, 3)])
        )


class ThinEvidence(ExplainCase):
    def test_a_missing_dump_is_no_mismatch_and_no_pass(self):
        for ranks in one_absent(absent=3), job(4):
            self.assert_unchecked("is from rank 3", self.write_dumps(ranks[:3]))
        self.assert_unchecked("none could be compared", self.write_dumps(job(1)))

    def test_an_empty_folder_hides_no_other_evidence_and_is_a_gap(self):
        (self.folder / "empty").mkdir()
        self.assert_blames("no-deadlock", [2], "empty", self.write_dumps(one_absent()))
        self.assert_unchecked("The folder empty is empty.", "empty", self.write_dumps(job(3)))
        self.assertIn("no flight-recorder dump", self.shardsim("explain", "empty", status=2).stderr)

    def test_dumps_without_dtypes_are_cleared_only_with_that_said(self):
        ranks = job(3)
        self.assertNotIn(
            "dtypes", str(self.explain("pass", self.write_dumps(ranks))["not_covered"])
        )
        for each in ranks:
            each.entries = [without(e, "input_dtypes", "output_dtypes") for e in each.entries]
        self.assertIn(
            "no dtypes", str(self.explain("pass", self.write_dumps(ranks))["not_covered"])
        )

    def test_a_call_that_all_made_blames_nobody_however_far_their_hosts_ran_ahead(self):
        ranks = [each.calls(1 + each.rank, **OPEN) for each in job(3)]
        self.assert_unchecked("every member made the call", self.write_dumps(ranks))

    def test_a_rank_that_came_after_the_timeout_is_pointed_out(self):
        ranks = [each.call(**OPEN) for each in job(3)]
        ranks[2].entries[-1]["time_created_ns"] += 629 * 10**9
        self.assert_unchecked("rank 2 made it only after", self.write_dumps(ranks))

    def test_gloos_last_call_may_be_pending_on_a_rank_that_it_has_returned_on(self):
        for name, verdict in ("all_reduce", "pass"), ("broadcast", "unchecked"):
            ranks = [each.call(name) for each in job(3)]
            ranks[0].entries[-1]["retired"] = False
            self.explain(verdict, self.write_dumps(as_gloos(ranks)))

    def test_a_gloo_subgroup_that_seems_to_lack_a_member_is_not_cleared(self):
        ranks = job(4, trio=[0, 1, 2])
        for each in ranks[:2]:
            each.call(group="trio")

        def encode(document):
            size = 3 if "trio" in document["pg_config"] else 4
            return as_pickle(document | {"pg_config": {"": {"ranks": str(list(range(size)))}}})

        self.assert_unchecked("rank 2 may belong", self.write_dumps(as_gloos(ranks), encode))

    def test_dumps_of_different_moments_are_no_hang(self):
        for more in {}, OPEN:
            ranks = job(3)
            for each in ranks[1:]:
                each.calls(5).call(**more)
            self.assert_unchecked("earlier moment", self.write_dumps(ranks))

    def test_an_earlier_runs_dump_is_left_out(self):
        ranks = one_absent()
        for entry in ranks[2].entries:
            entry["time_created_ns"] = START_NS - 86_400 * 10**9
        self.assert_unchecked("earlier run", self.write_dumps(ranks))

    def test_a_dump_without_a_recorder_or_cut_short_is_a_gap(self):
        empty = as_pickle({"version": "2.7", "pg_config": {}, "entries": []})
        for ranks in one_absent(), job(4):
            path = self.folder / self.write_dumps(ranks) / "trace_2"
            for contents, phrase in (path.read_bytes()[:-9], "cut short"), (empty, "BUFFER_SIZE"):
                path.write_bytes(contents)
                self.assert_unchecked(phrase, "dumps")

    def test_a_gloo_dump_written_one_timeout_after_its_last_call_is_not_cleared(self):
        self.explain("pass", self.write_dumps(as_gloos(job(2))))
        for late_ms in 10, 20_000:
            os.utime(self.folder / "dumps/trace_1", ns=(0, START_NS + (600_000 + late_ms) * 10**6))
            self.assert_unchecked("one timeout after", "dumps")

    def test_a_gloo_call_that_a_member_made_after_the_others_timeout_has_failed(self):
        ranks = as_gloos(job(3))
        ranks[2].entries[-1]["time_created_ns"] += 599 * 10**9
        self.explain("pass", self.write_dumps(ranks))
        ranks[2].entries[-1]["time_created_ns"] += 2 * 10**9
        self.assert_unchecked("rank 2 made it only after", self.write_dumps(ranks))

    def test_a_gloo_rank_that_dumped_before_its_last_call_was_retired_is_absent_from_the_next(self):
        ranks = as_gloos(one_absent())
        ranks[2].entries[-1]["retired"] = False
        finding = self.assert_blames("no-deadlock", [2], self.write_dumps(ranks))
        self.assertIn("call 4 of", finding["message"])

    def test_a_call_that_only_the_status_has_keeps_a_job_from_being_cleared(self):
        def encode(document):
            document["pg_status"]["0"]["last_enqueued_collective"] += 1
            return as_pickle(document)

        self.assert_unchecked("the dump does not list", self.write_dumps(job(3), encode))

    def test_a_failure_in_a_log_keeps_matching_dumps_from_being_cleared(self):
        dumps = self.write_dumps(job(4))
        result = self.explain("pass", dumps, self.write_log(["epoch 1, mean error: 0.3", "done"]))
        self.assertIn("No line of job.log", str(result["not_covered"]))
        for lines in [
            ["[rank2]: torch.OutOfMemoryError: CUDA out of memory"],
            ["Traceback (most recent call last):", '  File "a.py", line 1, in f', "KeyError: 3"],
            ["E0602 api.py:874] failed (exitcode: -9) local_rank: 2 (pid: 123)"],
            ["Root Cause (first observed failure):", "rank : 0 (x)", "exitcode : -6 (pid: 11)"],
            ["[ERROR] ['python', 'train.py'] exits with return code = -9"],
            ["(raylet) A worker died"],
            ["Reason: Evicted"],
            ["Received 15 death signal, shutting down workers"],
            ["Indexing.cu:1308: Assertion `index < size` failed."],
            ["NCCL WARN NET/IB : Got completion from peer with status=12"],
            ["srun: error: n1: task 2: Out Of Memory"],
            ["run.sh: line 3: 4242 Segmentation fault"],
        ]:
            for others in [dumps], []:
                self.assert_unchecked(lines[-1], *others, self.write_log(lines))

    def test_a_gloo_rank_that_may_have_timed_out_is_not_blamed_for_being_absent(self):
        self.assert_blames("no-deadlock", [2], self.write_dumps(as_gloos(one_absent())))
        os.utime(self.folder / "dumps/trace_2", ns=(0, START_NS + 600_010_000_000))
        self.assert_unchecked("rank 2: may have timed out too", "dumps")
        lines = [f"[rank{rank}]: {GLOO_TIMEOUT}\n" for rank in (0, 1, 3)]
        self.assert_unchecked("rank 2: may have", "dumps", self.write("part.log", lines[0]))
        self.assert_blames("no-deadlock", [2], "dumps", self.write("whole.log", "".join(lines)))
        self.write_dumps(as_gloos(job(3)))
        os.utime(self.folder / "dumps/trace_2", ns=(0, START_NS + 600_010_000_000))
        log = ["[rank0]: [Rank 0]: Ranks 2 failed to pass monitoredBarrier in 5000 ms"]
        log.append("[rank1]: Rank 1 successfully reached monitoredBarrier, but received errors")
        self.assert_blames("no-deadlock", [2], "dumps", self.write_log(log))

    def test_where_gloo_has_counted_sends_an_absent_rank_may_be_in_one(self):
        for ranks, verdict in (job(4), "pass"), (one_absent(), "unchecked"):
            for entry in ranks[0].entries:
                entry["op_id"] += 2
            result = self.explain(verdict, self.write_dumps(as_gloos(ranks)))
        self.assertIn("rank 2: may be in a send", str(result["unchecked"]))


def as_version(version):
    def encode(document):
        new_keys = ["collective_seq_id", "p2p_seq_id", "is_p2p", "process_group", "timeout_ms"]
        new_keys += ["input_dtypes", "output_dtypes"] + ["record_id", "op_id"] * (version != "1.4")
        entries = [
            without(each, *new_keys) | {"seq_id": each["collective_seq_id"]}
            for each in document["entries"]
        ]
        config = {"pg_config": {0: [0, 1, 2, 3]}} if version == "1.4" else {}
        return as_pickle({"version": version, "entries": entries} | config if version else entries)

    return encode


class Forms(ExplainCase):
    def test_every_form_gives_the_same_answer(self):
        def only_active(document):
            return as_pickle(
                document
                | {"entries": [each for each in document["entries"] if not each["retired"]]}
            )

        def of_a_vendor(document):
            return as_json(document).replace(b"nccl:all_reduce", b"hccl:all_sum")

        for name, options in {
            "JSON": {"encode": as_json, "name": "trace_{}.json"},
            "protocol 5": {"encode": lambda each: as_pickle(each, 5)},
            "gzip": {"encode": lambda each: gzip.compress(as_pickle(each)), "name": "{}.pkl.gz"},
            "wrapped": {"keep": 2},
            "vendor": {"encode": of_a_vendor},
            "host first": {"name": "ip-10-0-0-7_trace_{}"},
            "host last": {"name": "rank{}_gpu12"},
            "folders": {"name": "rank_{}/trace"},
            **{f"format {each}": {"encode": as_version(each)} for each in (None, "1.1", "1.4")},
        }.items():
            with self.subTest(name):
                self.explain("pass", self.write_dumps(job(4), **options))
                self.assert_blames("no-deadlock", [2], self.write_dumps(one_absent(), **options))
        self.assert_blames("no-deadlock", [2], self.write_dumps(one_absent(), only_active))

    def test_buffers_that_wrapped_at_different_calls_are_aligned_by_group(self):
        ranks = job(3, tp=[0, 1])
        for each in ranks:
            for step in range(20):
                each.call(size=[step])
                each.calls(3 * (each.rank < 2), group="tp")
        result = self.explain("pass", self.write_dumps(ranks, keep=10))
        self.assertIn("wrapped", [each["kind"] for each in result["not_covered"]])

    def test_a_pickle_and_its_json_are_one_dump_and_two_processes_are_not(self):
        ranks = one_absent()
        twin = self.folder / self.write_dumps(ranks) / "a_0.json"
        twin.write_bytes(as_json(ranks[0].document()))
        self.assertEqual(len(self.assert_blames("no-deadlock", [2], "dumps")["where"]), 4)
        twin.write_bytes(as_json(ranks[1].document()))
        self.assertIn("different processes", self.shardsim("explain", "dumps", status=2).stderr)

    def test_a_name_with_two_possible_ranks_needs_the_flag(self):
        self.write_dumps(one_absent())
        for rank in range(4):
            (self.folder / f"dumps/trace_{rank}").rename(
                self.folder / f"dumps/rank{rank}_pid{9 - rank}"
            )
        self.assertIn("--rank-after", self.shardsim("explain", "dumps", status=2).stderr)
        self.assert_blames("no-deadlock", [2], "dumps", "--rank-after", "rank")

    def test_the_report_of_1024_ranks_fits_a_screen_and_ends_with_the_command(self):
        teams = {f"t{first}": range(first, first + 8) for first in range(0, 1024, 8)}
        for differs in False, True:
            ranks = job(1024, steps=1, **teams)
            for each in ranks:
                if each.rank % 8 != 3:
                    group, size = f"t{each.rank // 8 * 8}", [each.rank * differs + 2]
                    each.call(group=group, size=size, line=each.rank, **OPEN)
            lines = self.shardsim("explain", self.write_dumps(ranks), status=1).stdout.splitlines()
            self.assertLessEqual(len(lines), 45)
            self.assertLessEqual(max(map(len, lines[:-1])), 120)
            self.assertTrue(lines[-1].endswith("launch --world 2..8 train.py"), lines[-1])


class Evil:
    def __reduce__(self):
        return os.mkdir, ("ran",)


class BadInput(ExplainCase):
    def refusal_of(self, contents):
        (self.folder / "trace_0").write_bytes(contents)
        return self.shardsim("explain", "trace_0", status=2).stderr

    def test_a_pickle_that_names_code_is_refused_and_not_run(self):
        self.write_dumps(job(2))
        for protocol in range(pickle.HIGHEST_PROTOCOL + 1):
            error = self.refusal_of(as_pickle({"entries": [Evil()]}, protocol))
            if protocol >= 2:
                self.assertIn("names a class or a function", error)
                self.shardsim("explain", "dumps", "trace_0", status=2)
        self.assertFalse((self.folder / "ran").exists())

    def test_input_past_a_limit_is_refused(self):
        nested = []
        for _ in range(17):
            nested = [nested]
        entry = job(1)[0].entries[0]
        repeated = {"entries": [entry | {"frames": entry["frames"] * 5000}] * 5000}
        for contents, words in [
            (as_pickle({"entries": nested}), "nested"),
            (b"\x80\x02" + b"(" * 10**6, "nested"),
            (b'{"pg_config":' + b"[" * 10**6, "nested"),
            (as_pickle(repeated), "repeats its values"),
            (as_pickle({"entries": [entry | {"input_sizes": [[2**40, 2**40]]}]}), "2^61"),
            (b"\x80\x02]r\xff\xff\xff\x7f.", "damaged"),
            (gzip.compress(b"\x80\x02") + gzip.compress(b"N" * 2**24) * 17, "256 MiB"),
        ]:
            self.assertIn(words, self.refusal_of(contents))

    def test_other_files_are_no_evidence(self):
        self.assertIn("no flight-recorder dump", self.refusal_of(b"epoch 1: loss 0.5\n"))
        self.assertIn("neither", self.refusal_of(as_pickle({"lr": 1})))

    def test_damaged_dumps_get_a_verdict_or_an_error(self):
        ranks = job(3, steps=1, tp=[0, 1])
        for each in ranks[:2]:
            each.call("all_to_all", group="tp", **OPEN).call("send 0->1", **OPEN)
        draw, path = random.Random(1), self.folder / self.write_dumps(ranks) / "trace_1"
        values = [
            None,
            -1,
            0,
            1,
            2**31,
            2**61 - 1,
            2**63,
            "",
            "0",
            "gloo:all_gather",
            "nccl:coalesced",
        ]
        values += ["nccl:recv 1<-99999", [], [[]], [[0, 2**60]], {}, ("", ""), 0.5, True]
        for _ in range(int(os.environ.get("EXPLAIN_MUTANTS", 300))):
            document = pickle.loads(as_pickle(ranks[1].document()))
            parts = [document, *document["entries"], *document["pg_status"].values()]
            for part in draw.choices(
                [*parts, *document["pg_config"].values()], k=draw.randint(0, 3)
            ):
                part[draw.choice(list(part))] = draw.choice(values)
            contents = bytearray(
                draw.choice([as_pickle, lambda each: json.dumps(each).encode()])(document)
            )
            for _ in range(draw.choice([0, 0, 1, 4])):
                at = draw.randrange(len(contents))
                contents[at : at + draw.randint(0, 2)] = draw.randbytes(draw.randint(0, 2))
            path.write_bytes(contents)
            self.assert_no_crash("dumps", bytes(contents))
