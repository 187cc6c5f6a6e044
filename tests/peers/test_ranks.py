"""The pools of forked ranks."""

import os
import time
import unittest

import torch

from shardsim.ranks import RankFailure, RankPools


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


class Pools(unittest.TestCase):
    def setUp(self):
        self.pools = RankPools(program, "cpu", max_ranks=4, max_uses=3)
        self.addCleanup(self.pools.close)

    def pids(self, *shape):
        return [answer["pid"] for answer in self.pools.take(*shape).ask("sum", 120)]

    def test_ranks_form_one_group_with_a_thread_each(self):
        answers = self.pools.take(3, 3).ask("sum", 120)
        self.assertEqual([(a["total"], a["threads"]) for a in answers], [(6, 1)] * 3)

    def test_a_group_is_kept_for_its_shape_until_its_last_use(self):
        first = self.pids(2, 2)
        self.assertNotEqual(self.pids(2, 1), first)
        self.assertEqual([self.pids(2, 2), self.pids(2, 2)], [first, first])
        self.assertNotEqual(self.pids(2, 2), first)
        self.assertFalse(any(map(exists, first)))

    def test_the_group_used_longest_ago_makes_room(self):
        one, two = self.pids(1, 1), self.pids(2, 2)
        self.pids(1, 1)
        three = self.pids(3, 3)
        self.assertEqual([exists(pid) for pid in one + two], [True, False, False])
        self.pools.close()
        self.assertFalse(any(map(exists, one + three)))

    def test_one_ranks_error_ends_those_that_wait_for_it(self):
        pids = self.pids(2, 2)
        with self.assertRaises(RankFailure) as caught:
            self.pools.take(2, 2).ask("raise", 120)
        self.assertEqual(caught.exception.ranks, [1])
        self.assertEqual(caught.exception.kind, "KeyError in test_ranks.py:answer")
        self.assertFalse(any(map(exists, pids)))
        self.assertEqual(len(self.pids(2, 2)), 2)

    def test_a_hang_names_the_silent_rank(self):
        self.pids(2, 2)
        with self.assertRaises(RankFailure) as caught:
            self.pools.take(2, 2).ask("hang", 1)
        self.assertEqual(caught.exception.kind, "hang")
        self.assertIn(1, caught.exception.ranks)
