"""What `launch` does without torch. tests/peers has the rest."""

import sys
import unittest.mock

from small_model import SmallModelCase

from shardsim.torch import server


class Spawner(unittest.TestCase):
    def has_started_all(self, children_before, children_after):
        """The script is in a join when its stack is dumped, and process 2 has joined the world."""
        patch, forker = unittest.mock.patch.object, server.Server(None, None)
        forker._pids = [1]
        with (
            patch(server, "_children_of", side_effect=[children_before, children_after]),
            patch(server, "_read", return_value=b""),
            patch(
                forker, "_dump", return_value='File "multiprocessing/process.py", line 1 in join'
            ),
        ):
            return forker.has_started_all({"pids": [2]})["has"]

    def test_a_rank_that_starts_just_before_the_join_is_not_missing(self):
        self.assertTrue(self.has_started_all([2], [2]))
        self.assertFalse(self.has_started_all([2], [2, 3]))


class WithoutTorch(SmallModelCase):
    def setUp(self):
        super().setUp()
        self.write("train.py", "print('mine')")
        self.write("torch.py", "raise ImportError('no torch here')")
        self.enterContext(unittest.mock.patch.dict("os.environ", SHARDSIM_PYTHON=sys.executable))

    def test_it_says_how_to_install_it(self):
        message = " ".join(self.line("launch train.py --world 0", status=3).stderr.split())
        self.assertIn("launch needs PyTorch", message)
        self.assertIn("-m pip install --upgrade torch", message)

    def test_repro_skips_the_programs_unless_one_is_named(self):
        bugs = self.result("repro", "--all")["bugs"]
        programs = [bug for bug in bugs if bug["form"] == "program"]
        self.assertEqual(programs, [bug for bug in bugs if bug["skipped"]])
        self.assertIn("UNCHECKED", self.line(f"repro {programs[0]['id']}", status=3).stdout)

    def test_bad_flags_are_refused_before_python_starts(self):
        for flags, cause in {
            "absent.py": "no such script",
            "--world 0 train.py": "from 1 to 1024",
            "--nproc-per-node gpu train.py": '--nproc-per-node cannot be "gpu"',
            "--world 1..4 --ranks-per-host 2 train.py": "3 ranks do not fill hosts of 2",
            "--spawns --world 2 train.py": "excludes",
            "--plan-for tpu train.py": "unknown device",
            "--require id-routing train.py": "unknown check",
            "--trace t.json train.py": "single world size",
            "--html train.py train.py": "an input of this run",
            "--junit torch.py train.py --config=torch.py": "an input of this run",
            "--wrld 2 train.py": "--world",
        }.items():
            self.assertIn(cause, self.line(f"launch {flags}", status=2).stderr, flags)
        self.assertEqual((self.folder / "train.py").read_text(), "print('mine')")
