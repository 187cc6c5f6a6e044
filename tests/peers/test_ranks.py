"""Forked ranks on real gloo."""

import os
import time
import unittest

import torch

from shardsim.ranks import RankFailure, Ranks


def program(device):
    def answer(request):
        rank = torch.distributed.get_rank()
        if request == "raise" and rank == 1:
            raise KeyError("no such table")
        if request == "hang" and rank == 1:
            time.sleep(600)
        total = torch.tensor(rank + 1)
        if request != "hang":
            torch.distributed.all_reduce(total)
        return {"pid": os.getpid(), "total": total.item(), "threads": torch.get_num_threads()}

    return answer


def exists(pid):
    return os.path.exists(f"/proc/{pid}")


class RealRanks(unittest.TestCase):
    def setUp(self):
        self.ranks = Ranks(program, 3, 3)
        self.addCleanup(self.ranks.close)
        self.answers = self.ranks.ask("sum", 120)

    def test_ranks_form_one_group_with_a_thread_each(self):
        self.assertEqual([(a["total"], a["threads"]) for a in self.answers], [(6, 1)] * 3)

    def test_one_ranks_error_ends_those_that_wait_for_it(self):
        with self.assertRaises(RankFailure) as caught:
            self.ranks.ask("raise", 120)
        self.assertEqual(caught.exception.ranks, [1])
        self.assertEqual(caught.exception.kind, "KeyError in test_ranks.py:answer")
        self.assertFalse(any(exists(answer["pid"]) for answer in self.answers))

    def test_a_hang_names_the_silent_rank(self):
        with self.assertRaises(RankFailure) as caught:
            self.ranks.ask("hang", 1)
        self.assertEqual(caught.exception.kind, "hang")
        self.assertIn(1, caught.exception.ranks)
