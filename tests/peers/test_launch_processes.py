"""How scripts are started and ended, and what the reports hold."""

import json
import os
import shlex
import signal
import subprocess
import sys
import time
import xml.etree.ElementTree as xml
from pathlib import Path

from launch_case import PROGRAM, LaunchCase

SPAWNER = """
import os, sys, torch, torch.distributed as dist, torch.multiprocessing as mp
torch.manual_seed(7)
def main(rank, world, queue=None):
    os.environ.update(MASTER_ADDR="localhost", MASTER_PORT="1234")
    print("starting", rank)
    {before}
    dist.init_process_group("gloo", rank={rank}, world_size=world)  # joins
    x = torch.rand(1)
    total = x.clone()
    {during}
    dist.all_reduce(total)
    assert torch.allclose(total, x * world)
    dist.destroy_process_group()
    if queue: queue.put(rank)
if __name__ == "__main__":
    {start}
    print("done")
"""


def spawner(start="mp.spawn(main, (3,), 3)", before="", during="", rank="rank"):
    return SPAWNER.format(start=start, before=before, during=during, rank=rank)


def is_alive(pid):
    return Path(f"/proc/{pid}").exists()


class Starting(LaunchCase):
    def test_a_script_gets_its_arguments_and_torchruns_variables(self):
        names = "RANK LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE GROUP_RANK".split()
        self.write("VALUE = 5", None, "package/helper.py")
        body = f"print(__name__, sys.argv[1:], helper.VALUE, *(os.environ[n] for n in {names}))"
        self.write("import helper\n" + body, name="package/script.py")
        self.write("from . import helper\n" + body, name="package/module.py")
        arguments = ["--world", "9", "--help", "[a,b]", "--", "run", "", "é"]
        for program in (["package/script.py"], ["-m", "package.module"]):
            flags = ["--json", "--nproc-per-node", 4, "--ranks-per-host", 2]
            (run,) = json.loads(self.command(*flags, *program, *arguments).stdout)["runs"]
            self.assertEqual(run["outputs"][3]["stdout"], f"__main__ {arguments} 5 3 1 4 2 1\n")
            self.assertEqual(shlex.split(run["replay"])[-len(arguments) :], arguments)
        done = self.command("-m", "package.absent")
        self.assertEqual(done.returncode, 2)
        self.assertIn("no module named 'package.absent'", done.stderr)

    def test_each_rank_has_random_numbers_of_its_own_and_a_seed_has_one_digest(self):
        body = """
        import random, numpy
        x = torch.tensor([torch.rand(1).item(), random.random(), numpy.random.rand()])
        print(x.tolist())
        both = torch.zeros(6)
        dist.all_gather_into_tensor(both, x)
        assert len(set(both.tolist())) == 6
        """
        flags = [[], ["--schedule-seed", 5], ["--seed", 1]]
        first, again, other = (self.passes(body, *each) for each in flags)
        self.assertEqual((first["digest"], first["output"]), (again["digest"], again["output"]))
        self.assertNotEqual(first["digest"], other["digest"])

    def test_a_package_that_reads_its_rank_on_import_is_not_shared(self):
        self.write("import os\nRANK = int(os.getenv('RANK', 0))", None, "site-packages/ranked.py")
        path = f"{self.folder}/site-packages:{os.environ['PYTHONPATH']}"
        self.passes("import ranked\nassert ranked.RANK == rank", PYTHONPATH=path)

    def test_a_rank_ends_as_python_would(self):
        body = """
        import atexit, threading
        log = open(f"log{rank}", "w")
        atexit.register(lambda: (dist.barrier(), log.write("at exit")))
        threading.Timer(0.1, log.write, ["thread, "]).start()
        """
        self.passes(body)
        self.assertEqual((self.folder / "log1").read_text(), "thread, at exit")

    def test_a_world_that_cannot_fit_is_refused(self):
        self.write("x = torch.ones(100 << 20); dist.barrier(); time.sleep(1)")
        done = self.command("--world", "2,64", "train.py", SHARDSIM_MEMORY_MIB="700")
        self.assertEqual((done.returncode, done.stdout), (3, ""))
        self.assertIn("64 ranks need at least", done.stderr)
        done = self.command("--world", 2, "train.py", SHARDSIM_MEMORY_MIB="700")
        self.assertEqual(done.returncode, 3)
        self.assertIn("Use fewer ranks", " ".join(done.stdout.split()))


class Spawning(LaunchCase):
    def test_spawned_ranks_import_the_script_afresh(self):
        start = "mp.spawn(main, (3,), 3); torch.rand(1); mp.spawn(main, (2,), 2)"
        run = self.passes(spawner(start), "--spawns", "--schedules", 2, backend=None)
        self.assertEqual(run["output"], "starting 0\nstarting 0\ndone\n")
        self.assertEqual(run["outputs"][2]["stdout"], "starting 2\n")

    def test_plain_processes_and_pools_may_be_ranks(self):
        for start in [
            "q = mp.Queue(); ps = [mp.Process(target=main, args=(r, 2, q)) for r in (0, 1)]; "
            "[p.start() for p in ps]; assert q.get() + q.get() == 1",
            "p = mp.Process(target=main, args=(1, 2)); p.start(); main(0, 2); p.join()",
            "with mp.get_context('spawn').Pool(2) as p: p.starmap(main, [(0, 2), (1, 2)], 1)",
        ]:
            self.assertEqual(self.passes(spawner(start), "--spawns", backend=None)["world_size"], 2)

    def test_what_goes_wrong_in_them_is_found(self):
        for check, words, script in [
            ("rank-error", "rank 2 raised Zero", spawner(during="1 / (rank - 2)  # here")),
            ("rank-error", "raised Zero", spawner(before="1 / (rank - 2)  # here")),
            ("rank-error", "signal 6", spawner(during="rank == 1 and os.abort()  # here")),
            ("rank-error", "raised Zero", spawner("mp.spawn(main, (2,), 2); 1 / 0  # here")),
            ("no-deadlock", "no process took", spawner("mp.spawn(main, (3,), 2)")),
            ("collective-match", "and as rank 0 of 3", spawner(rank="0")),
        ]:
            self.fails(check, words, script, "--spawns", backend=None)

    def test_without_the_flag_it_is_unchecked(self):
        self.is_unchecked("--spawns", "Add --spawns", spawner(), backend=None)


class Ending(LaunchCase):
    LITTER = """
    import subprocess
    from multiprocessing import shared_memory
    memory = shared_memory.SharedMemory(create=True, size=10)
    child = subprocess.Popen(["sleep", "600"], start_new_session=True)
    if (fork := os.fork()) == 0:
        time.sleep(600)
    from pathlib import Path
    own = {os.readlink(each) for each in Path("/proc/self/fd").iterdir() if each.exists()}
    for table in [*Path("/proc/net").glob("tcp*"), *Path("/proc/net").glob("udp*")]:
        assert not own & {f"socket:[{row.split()[9]}]" for row in table.open()}
    with open("litter", "a") as file:
        print(memory.name, os.getpid(), os.getppid(), child.pid, fork, file=file)
    dist.barrier()
    """

    def assert_nothing_is_left(self):
        lines = [line.split() for line in (self.folder / "litter").read_text().splitlines()]
        self.assertEqual(len(lines), 2)
        self.assertEqual([pid for _, *pids in lines for pid in pids if is_alive(pid)], [])
        self.assertEqual([name for name, *_ in lines if Path("/dev/shm", name).exists()], [])
        self.assertEqual(list((self.folder / "temporary").iterdir()), [])
        (self.folder / "litter").unlink()

    def setUp(self):
        super().setUp()
        (self.folder / "temporary").mkdir()
        self.variables = {"TMPDIR": str(self.folder / "temporary")}

    def test_no_ending_leaves_anything_behind(self):
        for ending in ["pass", "os.abort()"]:
            document = self.launch(self.LITTER + ending, fresh=True, **self.variables)
            self.assertEqual(document["ok"], ending == "pass")
            self.assert_nothing_is_left()

    def test_nor_does_ctrl_c(self):
        self.write(self.LITTER + "open('spinning', 'w')\n    while True: pass")
        environment = os.environ | self.variables | {"SHARDSIM_PYTHON": sys.executable}
        words = [PROGRAM, "launch", "--world", "2", "--html", "page.html", "train.py"]
        # A shell's background job ignores the signal, and so would its children.
        self.addCleanup(signal.signal, signal.SIGINT, signal.getsignal(signal.SIGINT))
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with subprocess.Popen(words, cwd=self.folder, env=environment) as process:
            while not (self.folder / "spinning").exists() and process.poll() is None:
                time.sleep(0.02)
            process.send_signal(signal.SIGINT)
        self.assertEqual(process.returncode, -signal.SIGINT)
        self.assert_nothing_is_left()
        self.assertEqual(list(self.folder.glob("*page*")), [])


class Reports(LaunchCase):
    HANG = """
    for line in range(500): print("line", line, "\\x1b[2J<b>")
    dist.all_reduce(torch.ones(8))
    if rank == 2: dist.barrier()
    """

    def test_each_form_shows_the_finding(self):
        self.write(self.HANG)
        done = self.command("--world", "1..4", "--junit", "j.xml", "--html", "p.html", "train.py")
        self.assertEqual(done.returncode, 1)
        self.assertLess(len(done.stdout.splitlines()), 50)
        self.assertNotIn("\x1b", done.stdout)
        self.assertRegex(done.stdout, r"no-deadlock +✓ +✓ +✗ +✗")
        self.assertIn("rank 2 at train.py:9: if rank == 2: dist.barrier()", done.stdout)
        replay = shlex.split(done.stdout.partition("replay: ")[2].splitlines()[0])
        self.assertIn("FAIL on 3 ranks: no-deadlock", self.command(*replay[2:]).stdout)
        failures = xml.parse(self.folder / "j.xml").findall(".//testcase/failure/..")
        self.assertEqual([each.get("name") for each in failures], ["no-deadlock"] * 2)
        page = (self.folder / "p.html").read_text()
        self.assertIn("barrier at train.py:9", page)
        self.assertNotIn("<b>", page)

    def test_a_trace_has_each_ranks_calls(self):
        self.launch(self.HANG, "--trace", "t.json", world=3)
        events = json.loads((self.folder / "t.json").read_text())["traceEvents"]
        calls = [(e["pid"] - 1, e["name"]) for e in events if e.get("cat") == "collective"]
        self.assertIn((0, "all_reduce at train.py:8"), calls)
        self.assertEqual(calls[-1], (2, "barrier at train.py:9 (never ended)"))

    def test_a_required_check_must_have_had_something_to_compare(self):
        document = self.launch("dist.barrier()", "--require", "happens-before")
        self.assertIn("no call was asynchronous", document["runs"][0]["unmet"][0])
