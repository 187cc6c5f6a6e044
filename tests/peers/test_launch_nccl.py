"""launch against what real NCCL did with each case of nccl_cases.py."""

import itertools
import json
from pathlib import Path

import nccl_cases
import torch
from launch_case import LaunchCase

from shardsim.torch.buffers import permutation_of

LINES = Path(__file__).with_name("nccl_outcomes.txt").read_text().splitlines()[1:]
OUTCOMES = dict(line.rsplit(" ", 1) for line in LINES)


def runs_alone(case):
    """Whether it spoils later cases: by a finding, or by an error after a part has been sent."""
    call, _, outward, *_ = case.split()
    if OUTCOMES[case] == "raises":
        return call in ("gather", "scatter", "ring") and outward != "plain"
    return OUTCOMES[case] == "wrong" or outward in nccl_cases.CHANGES


class Nccl(LaunchCase):
    def outcomes_of(self, *cases):
        """The first finding's check in place of all, if there is one."""
        done = self.command("--json", "--world", 2, nccl_cases.__file__, *cases)
        (run,) = json.loads(done.stdout)["runs"]
        if run["verdict"] != "pass":
            return [run["findings"][0]["check"]]
        answers = zip(*(each["stdout"].splitlines() for each in run["outputs"]), strict=True)
        return ["raises" if "raises" in pair else nccl_cases.checksum(pair) for pair in answers]

    def test_the_record_has_every_case(self):
        self.assertEqual(list(OUTCOMES), [" ".join(case) for case in nccl_cases.cases()])

    def test_calls_give_nccls_values_and_raise_where_it_does(self):
        expected = {case: each for case, each in OUTCOMES.items() if not runs_alone(case)}
        self.assertEqual(dict(zip(expected, self.outcomes_of(*expected), strict=True)), expected)

    def test_a_call_that_nccl_gets_wrong_or_refuses_on_the_root_never_passes(self):
        for case in filter(runs_alone, OUTCOMES):
            # NCCL also moves elements between buffers of different shapes, which launch may refuse.
            allowed = {"shape-invariants", "collective-match", OUTCOMES[case]}
            if OUTCOMES[case] == "raises":
                allowed = {"raises", "no-deadlock"}
            with self.subTest(case):
                self.assertIn(*self.outcomes_of(case), allowed)


class MemoryFormats(LaunchCase):
    def test_permutations_are_equal_exactly_where_copied_memory_keeps_each_elements_place(self):
        def laid_out(shape, order):
            tensor = torch.empty_permuted(shape, (0, *order), dtype=torch.int64)
            return tensor.copy_(torch.arange(tensor.numel()).view(shape))

        shapes = [(2, 2, 3, 4), (2, 2, 12), (2, 2, 3, 1, 4), (1, 4, 3, 4), (4, 1, 3, 4), (48,)]
        tensors = [
            laid_out(shape, order)
            for shape in shapes
            for order in itertools.permutations(range(1, len(shape)))
        ]
        for a, b in itertools.combinations(tensors, 2):
            lie_alike = torch.equal(a.as_strided([48], [1]), b.as_strided([48], [1]))
            self.assertEqual(
                permutation_of(a) == permutation_of(b), lie_alike, (a.stride(), b.stride())
            )
