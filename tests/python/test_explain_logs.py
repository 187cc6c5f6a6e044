"""`explain` on each form of log line, as people paste them."""

import json
import os
import random
import subprocess
import textwrap
from pathlib import Path

from command_case import PROGRAM
from explain_case import ExplainCase
from flight_records import head, job, signalled, stuck, tag, timeout

PLAN = (Path(__file__).parents[2] / "fixtures/printed/plan.txt").read_text()
ABSENT = [*stuck(0, 120), *stuck(1, 120), signalled(2, 119), *stuck(3, 120, enqueued=125)]
UNEQUAL = [line for rank in range(4) for line in stuck(rank, 120, counts=[640 + (rank == 2)] * 2)]
GLOO = "RuntimeError: [/src/gloo/gloo/transport/tcp/pair.cc:78] "


def traceback(rank, line, error):
    lines = [
        "Traceback (most recent call last):",
        f'  File "/job/train.py", line {line}, in <module>',
        "    step()",
        '  File "/env/lib/python3.11/site-packages/torch/x.py", line 3, in f',
        error,
    ]
    return [f"[rank{rank}]: {each}" for each in lines]


def fingerprint(rank, operation="ALLREDUCE", shape=4, number=6):
    return (
        f"Rank {rank} is running collective: CollectiveFingerPrint(SequenceNumber={number}, "
        f"OpType={operation}, TensorShape=[{shape}], TensorDtypes=Float, TensorDeviceTypes=T(a=b))"
    )


class Watchdog(ExplainCase):
    def test_each_head_and_form_of_the_timeout(self):
        for name, line in {
            "2022": lambda r, op: "[E ProcessGroupNCCL.cpp:737] " + timeout(r, 9, op, None),
            "2024": lambda r, op: f"[rank{r}]:[E ProcessGroupNCCL.cpp:523] " + timeout(r, 9, op),
            "dated": lambda r, op: head(r) + timeout(r, 9, op),
            "bare": lambda r, op: timeout(r, 9, op),
            "exception": lambda r, op: (
                f"{head(r)}[PG 0 Rank {r}] Process group watchdog thread "
                f"terminated with exception: {timeout(r, 9, op)}\n  what():  {timeout(r, 9, op)}"
            ),
        }.items():
            with self.subTest(name):
                lines = [line(rank, "BROADCAST" if rank == 1 else "ALLREDUCE") for rank in range(3)]
                finding = self.assert_blames("collective-match", [1], self.write_log(lines))
                self.assertIn("rank 1: broadcast", finding["message"])

    def test_each_tag_and_form_of_the_status(self):
        counts = "last enqueued NCCL work: 121, last completed NCCL work: 119."
        for status in [
            f"Exception (either an error or timeout) detected by watchdog at work: 120, {counts}",
            f"Timeout at NCCL work: 120, {counts}",
            " failure detected by watchdog at work sequence id: 120 PG status: last enqueued work: "
            "121, last started work: 7, last completed work: 119",
        ]:
            for name in (
                "PG 0",
                "PG 0 (default_pg)",
                "PG ID 0 PG GUID 0",
                "PG ID 3 PG GUID 9(default_pg)",
            ):
                lines = [f"{head(rank)}[{name} Rank {rank}] {status}" for rank in (0, 2)]
                with self.subTest(lines[0]):
                    self.assert_blames(
                        "no-deadlock", [1], self.write_log([*lines, signalled(1, 119)])
                    )

    def test_a_pasted_log_gives_the_clean_ones_answer(self):
        def wrapped(lines, **options):
            return [part for line in lines for part in textwrap.wrap(line, 80, **options)]

        for name, change in {
            "clean": list,
            "prefixed": lambda lines: [
                f"3: (Worker pid=77) \x1b[36m{line}\x1b[0m" for line in lines
            ],
            "after a bar": lambda lines: [
                f" 5%|█ | 1/20 [00:01<00:09]\r 6%|█{line}" for line in lines
            ],
            "repeated": lambda lines: lines * 3,
            "reversed": lambda lines: lines[::-1],
            "run together": lambda lines: ["".join(lines)],
            "wrapped": wrapped,
            "quoted": lambda lines: wrapped(lines, initial_indent="> ", subsequent_indent="> "),
            "chopped": lambda lines: [
                each[i : i + 61] for each in lines for i in range(0, len(each), 61)
            ],
            "JSON": lambda lines: [json.dumps({"time": 5, "message": line}) for line in lines],
            "CRLF": lambda lines: ["\ufeff" + "\r\n\r\n".join(lines)],
        }.items():
            with self.subTest(name):
                self.assert_blames("no-deadlock", [2], self.write_log(change(ABSENT)))
                self.assert_blames("collective-match", [2], self.write_log(change(UNEQUAL)))

    def test_an_error_that_a_rank_outlived_comes_after_the_rank_that_it_then_waited_for(self):
        caught = traceback(1, 9, "ConnectionError: retrying")
        result = self.explain("fail", self.write_log(caught + ABSENT))
        found = [(each["check"], each["ranks"]) for each in result["findings"]]
        self.assertEqual(found, [("no-deadlock", [2]), ("rank-error", [1])])
        fatal = [*caught, *stuck(0, 120), signalled(1, 120, 119), signalled(2, 119), *stuck(3, 120)]
        self.assert_blames("rank-error", [1], self.write_log(fatal))

    def test_a_traceback_amid_the_lines_of_a_ranks_own_logger_is_no_finding(self):
        lines = ["[rank1]: step 1", *traceback(1, 9, "KeyError: 3")]
        self.assert_blames("rank-error", [1], self.write_log(lines))
        self.assert_blames("rank-error", [1], self.write_log([*lines[1:], "[rank1]: a hint"]))
        self.assert_unchecked("KeyError: 3", self.write_log([*lines, "[rank1]: step 2"]))

    def test_an_exit_code_that_nothing_explains_is_quoted(self):
        lines = ["Root Cause (first observed failure):", "rank : 1 (x)", "exitcode : 3 (pid: 9)"]
        self.assert_unchecked("rank 1 fail first, with exit code 3", self.write_log(lines))

    def test_a_rank_whose_line_is_cut_is_not_said_to_have_finished(self):
        cut = signalled(2, 120, 119).partition("9.This")[0]
        log = self.write_log([*stuck(0, 120), *stuck(1, 120), cut])
        self.assertNotIn("finished it", self.shardsim("explain", log, status=3).stdout)

    def test_standard_input(self):
        words, text = [PROGRAM, "explain", "-"], "\n".join(ABSENT)
        done = subprocess.run(words, input=text, capture_output=True, text=True)
        self.assertIn("FAIL no-deadlock: rank 2 is at fault", done.stdout)

    def test_no_cut_makes_a_finding_of_a_call_that_all_made(self):
        lines = [line for rank in range(3) for line in stuck(rank, 120, counts=(640, 640))]
        for last in *stuck(3, 120, counts=(640, 640)), signalled(3, 120, 119):
            for end in range(len(last) - 150, len(last), 2):
                self.explain("unchecked", self.write_log("\n".join([*lines, last[:end]])))

    def test_ranks_that_ran_ahead_or_are_silent_are_not_blamed(self):
        lines = [line for rank in (0, 1, 3) for line in stuck(rank, 50, enqueued=57 + rank)]
        self.assert_unchecked("is from rank 2", self.write_log(lines))
        self.assert_unchecked("suspect", self.write_log(lines + stuck(2, 50)))
        self.assert_unchecked("ranks 4-7", "job.log", "--world", 8)
        self.shardsim("explain", "job.log", "--world", 3, status=2)

    def test_a_ranks_lowest_number_counts(self):
        later = [
            head(rank) + timeout(rank, 121, "BROADCAST" if rank else "GATHER") for rank in (0, 1, 3)
        ]
        self.assert_blames("no-deadlock", [2], self.write_log(later + ABSENT + later))

    def test_sizes_may_differ_in_an_all_to_all_whose_totals_are_known_only_with_the_world(self):
        lines = [
            each
            for r in range(3)
            for each in stuck(r, 5, operation="ALLTOALL_BASE", counts=(r + 1, 3))
        ]
        self.assert_unchecked("the splits", self.write_log(lines))
        self.assert_blames("collective-match", [], "job.log", "--world", 3)

    def test_a_scatters_own_piece_is_its_input_and_only_the_root_has_an_output(self):
        def log(*counts):
            ranks = [stuck(r, 7, operation="SCATTER", counts=each) for r, each in enumerate(counts)]
            return self.write_log([line for lines in ranks for line in lines])

        self.explain("unchecked", log((48, 144), (48, 0), (48, 0)))
        self.assert_blames("collective-match", [2], log((48, 144), (48, 0), (24, 0)))

    def test_sends_and_batches_are_not_compared_with_collectives(self):
        for call in {"operation": "RECV"}, {"operation": "COALESCED", "counts": [2**64 - 1] * 2}:
            lines = [*stuck(0, 5), *stuck(1, 5), *stuck(2, 5, **call)]
            self.assert_unchecked("whose peers the log does not name", self.write_log(lines))

    def test_groups_are_told_apart_and_waits_followed_across_them(self):
        first = [*stuck(0, 7, group="2"), *stuck(1, 7, group="2")]
        second = [
            line for r in (2, 3) for line in stuck(r, 7, member=r - 2, group="3", counts=(8, 8))
        ]
        self.explain("unchecked", self.write_log(first + second))
        alike = [line.replace("GUID 3", "GUID 2") for line in second]
        self.assert_unchecked("one and the same group", self.write_log(first + alike))
        lines = [*first, signalled(0, 40), signalled(1, 40), *stuck(2, 41), *stuck(3, 41)]
        waits = self.explain("unchecked", self.write_log(lines))["waits"]
        self.assertEqual(
            [(each["waiting"], each["absent"]) for each in waits], [([2, 3], [0, 1]), ([0, 1], [])]
        )

    def test_the_failed_collectives_stack_gives_the_users_line(self):
        stack = [
            head(2) + "Stack trace of the failed collective: ",
            "#0 all_reduce from /env/lib/python3.11/site-packages/torch/distributed/c10d.py:3174",
            "#1 step from /job/model.py:88",
            "#2 <module> from /job/train.py:12",
            head(3) + "Stack trace of the failed collective not found, potentially because",
        ]
        finding = self.assert_blames("collective-match", [2], self.write_log(UNEQUAL + stack))
        self.assertEqual(
            finding["where"], [{"rank": 2, "file": "/job/model.py", "line": 88, "function": "step"}]
        )
        self.assertTrue(finding["replay"].endswith(" train.py"))

    def test_the_desync_report(self):
        first = [head(0) + timeout(0, 6), "\t - [0] Timeout at collective: ALLREDUCE, #6"]
        snapshot = [
            "\t - Snapshot of ranks' latest states:",
            "\t   #6 started ranks:",
            "\t     [0, 1, 3] started ALLREDUCE",
        ]
        lagging = "\t     [2] finished collective #5, but didn't join collective #6 (count from 1)"
        self.assert_blames("no-deadlock", [2], self.write_log([*first, lagging, *snapshot]))
        joined = "\t   - [0, 1, 2] joined but didn't finish collective #6 (count from 1)"
        self.assert_unchecked("ranks 0-2 did not finish", self.write_log([*first, joined]))
        never = "ranks [1] are the lagging ranks that caused this timeout. They never joined any"
        self.assert_blames("no-deadlock", [1], self.write_log([*stuck(0, 1), *stuck(2, 1), never]))

    def test_symptoms_alone_are_unchecked(self):
        for line in [
            tag(1) + "First PG on this rank to signal dumping.",
            tag(1) + "Observed flight recorder dump signal from another rank via TCPStore.",
            "[Rank 1] To avoid data inconsistency, we are taking the entire process down.",
            "[Rank 1] Some NCCL operations have failed or timed out.",
            "[Rank 1] Work timed out in blocking wait.",
            "Operation timed out after 600000 ms",
            "NCCL operation timed out",
        ]:
            with self.subTest(line):
                self.assert_unchecked("signs of a timeout", self.write_log([head(1) + line]))
        line = f"{head(2)}{tag(2)}ProcessGroupNCCL's watchdog got stuck for 480 seconds"
        self.assert_unchecked("on the GIL", self.write_log([*ABSENT, line]))


class Gloo(ExplainCase):
    def test_a_timeout_or_a_lost_peer_gives_the_line_and_blames_nobody(self):
        for error in [
            "Timed out waiting 2000ms for recv operation to complete",
            "Timed out waiting 2000ms for send operation to complete",
            "Read error [127.0.0.1]:4: Connection reset by peer. This is",
            "Connection closed by peer [127.0.0.1]:4",
        ]:
            log = self.write_log(traceback(0, 27, GLOO + error) + traceback(2, 27, GLOO + error))
            self.assert_unchecked(
                "ranks 0, 2: a call timed out or lost its connection, at /job/train.py:27",
                log,
            )

    def test_an_abort_is_a_mismatch_of_ranks_that_cannot_be_named(self):
        line = "what(): [enforce fail at pair.cc:464] op.preamble.length <= op.nbytes. 272 vs 4. R"
        finding = self.assert_blames("collective-match", [], self.write_log([line]))
        self.assertIn("272 bytes", finding["message"])

    def test_the_monitored_barrier(self):
        lines = [
            "[rank0]: RuntimeError: [Rank 0]: Ranks 1, 4 failed to pass monitoredBarrier in 9 ms",
            *(
                f"[rank{r}]: RuntimeError: Rank {r} successfully reached monitoredBarrier, but"
                for r in (2, 3)
            ),
        ]
        self.assert_blames("no-deadlock", [1, 4], self.write_log(lines))

    def test_fingerprints_count_from_0(self):
        for odd in {"shape": 5}, {"operation": "BROADCAST"}, {"number": 7}:
            prints = [fingerprint(0), fingerprint(1, **odd), fingerprint(2)]
            lines = [
                f"[rank{a}]: Detected mismatch between collectives. {prints[a]}, but {prints[b]}."
                for a, b in ((0, 1), (2, 1))
            ]
            self.assertIn(
                "call 7",
                self.assert_blames("collective-match", [1], self.write_log(lines))["message"],
            )
            self.assert_blames("collective-match", [0, 1], self.write_log(lines[:1]), tie=True)


class OtherEvidence(ExplainCase):
    def test_a_ranks_own_exception_is_the_cause_and_an_echo_is_not(self):
        own = traceback(2, 9, "torch.OutOfMemoryError: CUDA out of memory.")
        echo = traceback(0, 20, "RuntimeError: CUDA error: an illegal memory access")
        mixed = [line for pair in zip(own, echo, strict=True) for line in pair]
        finding = self.assert_blames("rank-error", [2], self.write_log([*stuck(0, 5), *mixed]))
        self.assertEqual(finding["where"][0]["line"], 9)
        self.assertIn("out of memory", finding["message"])

    def test_errors_at_one_line_are_told_apart_and_outlast_a_failed_cleanup(self):
        lines = [*traceback(0, 9, "IndexError: 1"), *traceback(1, 9, "IndexError: 2")]
        lines += [*traceback(2, 9, "KeyError: 3"), *traceback(2, 30, GLOO + "Timed out waiting")]
        findings = self.explain("fail", self.write_log(lines))["findings"]
        self.assertEqual([each["ranks"] for each in findings], [[2], [0, 1]])

    def test_a_launchers_report_of_a_dead_rank(self):
        unprefixed = [line.partition(": ")[2] for line in traceback(0, 9, "ValueError: bad")]
        root_cause = ["Root Cause (first observed failure):", "[0]:", "  host      : a"]
        for lines in [
            ["-- Process 5 terminated with the following error:", *unprefixed],
            ["ProcessExitedException: process 5 terminated with signal SIGKILL"],
            [*root_cause, "  rank      : 5 (local_rank: 1)", "  exitcode  : -9 (pid: 7)"],
        ]:
            self.assert_blames("rank-error", [5], self.write_log(lines))
        aborted = [*root_cause, "  rank      : 0 (local_rank: 0)", "  exitcode  : -6 (pid: 7)"]
        self.assert_blames("no-deadlock", [2], self.write_log(ABSENT + aborted))

    def test_a_log_of_two_runs_blames_nobody(self):
        later = [line for rank in range(4) for line in stuck(rank, 500)]
        for lines in ABSENT + later, later + ABSENT:
            self.assert_unchecked("several runs", self.write_log(lines))

    def test_a_plan_in_the_same_log_is_judged(self):
        result = self.explain(
            "fail", self.write_log([PLAN.replace("[389, 0] ", "[390, 0] "), *ABSENT])
        )
        self.assertEqual(
            [each["check"] for each in result["findings"]], ["no-deadlock", "exact-cover"]
        )
        self.assert_unchecked("have no gap or overlap", self.write_log([PLAN]))
        dumps = self.write_dumps(job(4))
        self.explain("pass", dumps, self.write_log([PLAN]))
        self.assert_unchecked("not whole", dumps, self.write_log([PLAN[: PLAN.rindex("grid")]]))
        self.assert_unchecked(
            "planned differently", self.write_log([PLAN, PLAN.replace("| [1, 0]", "| [0, 1]")])
        )

    def test_damaged_logs_are_never_cleared(self):
        lines = [
            *ABSENT,
            *traceback(1, 5, GLOO + "Timed out waiting"),
            fingerprint(1),
            fingerprint(2, shape=3),
        ]
        lines += [
            "[2] finished collective #5, but",
            "Stack trace of the failed collective",
            "#0 f from a.py:1",
        ]
        pieces = ["", "[", "]", "\n", ",", "-1", "65535", "9" * 30, "[rank", "[PG ", "Rank 7", "#"]
        draw = random.Random(1)
        for _ in range(int(os.environ.get("EXPLAIN_MUTANTS", 300))):
            text = "\n".join(draw.choices(lines, k=12))
            for _ in range(draw.randint(1, 30)):
                at = draw.randrange(len(text))
                text = text[:at] + draw.choice(pieces) + text[at + draw.randint(0, 3) :]
            self.assertNotEqual(
                self.assert_no_crash(self.write_log(text), text).get("verdict"), "pass"
            )
