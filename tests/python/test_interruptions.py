"""Real signals, at the moment when they could do most harm."""

import contextlib
import json
import os
import resource
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from command_case import PROGRAM
from small_model import SmallModelCase

SIGNALS = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]
# Large enough that most of the time goes into saving it.
LARGE = "--set tables.user.num_embeddings=400000 --set tables.user.storage=flat"
ENDLESS_TRAINING = f"train model.toml --data ratings.csv {LARGE} --epochs 1000000 --save saved"
# It reads its requests, says so, and never answers. It has a child of its own.
DEAF_TARGET = "--target 'sleep 1000 & read request; touch asked; wait'"


def members_of_session(session, states="RSDT"):
    members = []
    # A pattern with the file's name would look at it, and raise if its process has just ended.
    for stat in (each / "stat" for each in Path("/proc").glob("[0-9]*")):
        with contextlib.suppress(OSError):
            state, _, _, its_session = stat.read_text().rpartition(")")[2].split()[:4]
            if int(its_session) == session and state in states:
                members.append(int(stat.parent.name))
    return members


def as_a_terminal_starts_it():
    for number in SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    # An endless write that no signal stops must not fill the disk.
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**31, 2**31))


class InterruptionTest(SmallModelCase):
    def start(self, line, program=(PROGRAM,), **options):
        self.temporary = self.enterContext(tempfile.TemporaryDirectory())
        defaults = {"stdout": subprocess.DEVNULL, "preexec_fn": as_a_terminal_starts_it}
        process = subprocess.Popen(
            [*program, *shlex.split(line)],
            cwd=self.folder,
            env=os.environ | {"TMPDIR": self.temporary},
            start_new_session=True,
            **defaults | options,
        )
        self.addCleanup(process.wait)
        self.addCleanup(process.kill)
        return process

    def wait_until(self, condition, process=None):
        deadline = time.monotonic() + 300
        while not condition():
            self.assertLess(time.monotonic(), deadline)
            self.assertTrue(process is None or process.poll() is None, "it ended too soon")
            time.sleep(0.002)

    def interrupt(self, process, number, when):
        """Signals the whole group, as a terminal and `timeout` do."""
        self.wait_until(when, process)
        os.killpg(process.pid, number)
        self.assertEqual(process.wait(300), -number)
        self.wait_until(lambda: not members_of_session(process.pid))
        self.assertEqual(os.listdir(self.temporary), [])

    def spare_files(self):
        """Those of the checkpoint's folder that its manifest does not name."""
        listed = json.loads((self.folder / "saved/manifest.json").read_text())["files"]
        return set(os.listdir(self.folder / "saved")) - {"manifest.json", *listed}

    def interrupt_saves(self, line, numbers):
        self.line(f"run model.toml {LARGE} --steps 1 --save saved")
        for number in numbers:
            with self.subTest(number.name):
                self.interrupt(self.start(line), number, self.spare_files)
                self.assertEqual(self.spare_files(), set())
                self.line("reshard saved --to model.toml --dry-run " + LARGE)

    def test_a_run_keeps_the_earlier_file_of_each_flag(self):
        flags = ["record", "trace", "junit", "html"]
        for flag in flags[1:]:
            self.write(flag, "earlier")
        before = self.files()
        line = "run model.toml --schedules 1000000000 " + " ".join(f"--{f} {f}" for f in flags)

        def has_opened_all():
            with contextlib.suppress(OSError):
                links = [os.readlink(fd) for fd in Path(f"/proc/{process.pid}/fd").iterdir()]
                return sum(link.endswith("(deleted)") for link in links) >= len(flags)

        try:
            os.close(os.open(self.folder, os.O_TMPFILE | os.O_WRONLY))
        except OSError:
            self.skipTest("this file system has no files without names")
        for number in [*SIGNALS, signal.SIGKILL]:
            process = self.start(line)
            self.interrupt(process, number, has_opened_all)
            self.assertEqual(self.files(), before)

    def test_training_leaves_one_whole_checkpoint(self):
        self.interrupt_saves(ENDLESS_TRAINING, SIGNALS)

    def test_a_run_leaves_one_whole_checkpoint(self):
        line = f"run model.toml {LARGE} --steps 1 --schedules 1000000 --save saved"
        self.interrupt_saves(line, [signal.SIGINT])

    def test_a_job_leaves_one_whole_checkpoint_and_nothing_of_mpi(self):
        self.needs_mpi()
        self.interrupt_saves(ENDLESS_TRAINING + " --backend mpi", SIGNALS[:2])

    def test_a_signal_to_the_command_alone_ends_mpirun_first(self):
        self.needs_mpi()
        process = self.start("run model.toml --schedules 1000000000 --backend mpi")
        self.wait_until(lambda: len(members_of_session(process.pid)) >= 4, process)
        mpirun = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().strip()
        process.send_signal(signal.SIGHUP)
        self.assertEqual(process.wait(300), -signal.SIGHUP)
        self.assertNotIn(int(mpirun), members_of_session(process.pid))
        self.wait_until(lambda: not members_of_session(process.pid))

    def test_ctrl_c_ends_a_job_whose_mpirun_then_hangs(self):
        self.needs_mpi()
        real = shlex.quote(shutil.which("mpirun"))
        self.write(
            "mpirun", f'#!/bin/sh\n{real} "$@" &\ntrap "kill $!" TERM\nwait\nwait\nexec sleep 900'
        )
        (self.folder / "mpirun").chmod(0o755)
        program = ("env", f"PATH={self.folder}:{os.environ['PATH']}", PROGRAM)
        process = self.start(ENDLESS_TRAINING + " --backend mpi", program)
        self.interrupt(process, signal.SIGINT, (self.folder / "saved/manifest.json").exists)

    def test_ctrl_z_pauses_a_jobs_ranks_until_it_is_continued(self):
        self.needs_mpi()
        process = self.start(ENDLESS_TRAINING + " --backend mpi")
        self.wait_until((self.folder / "saved/manifest.json").exists, process)
        process.send_signal(signal.SIGTSTP)
        self.wait_until(lambda: len(members_of_session(process.pid, "T")) >= 3, process)
        process.send_signal(signal.SIGCONT)
        self.interrupt(process, signal.SIGINT, lambda: not members_of_session(process.pid, "T"))

    def test_a_reshard_in_place_keeps_the_checkpoint(self):
        huge = "--set tables.user.num_embeddings=400000000"
        self.line(f"run model.toml {huge} --save saved")
        before = self.files()
        for number in [*SIGNALS, signal.SIGPIPE]:
            process = self.start(f"reshard saved --to model.toml {huge} --world 1 --out saved")
            self.interrupt(process, number, self.spare_files)
            self.assertEqual(self.files(), before)

    def test_an_analysis_keeps_the_earlier_results(self):
        line = "analyze ratings.csv --metric seqlen,id_frequency --out out"
        self.line(line)
        before = self.files()
        for flags in ["", "--world 2", "--world 2 --backend mpi"]:
            with self.subTest(flags):
                if "mpi" in flags:
                    self.needs_mpi()
                process = self.start(f"{line} --num-embeddings 2000000000 {flags}")
                self.interrupt(process, signal.SIGINT, lambda: any(self.folder.glob("out/.draft*")))
                self.assertEqual(self.files(), before)

    def test_tuning_keeps_the_earlier_scenario(self):
        self.write("tuned.toml", "earlier")
        before = self.files()
        process = self.start("tune-zch /dev/stdin --out tuned.toml", stdin=subprocess.PIPE)
        with process.stdin as pipe:
            # More than a pipe holds, so it has been reading.
            pipe.write(b"id\n" + b"1\n" * 200000)
            pipe.flush()
            self.interrupt(process, signal.SIGINT, lambda: True)
        self.assertEqual(self.files(), before)

    def test_fuzzing_reports_what_it_has_and_ends_its_workers(self):
        for number in SIGNALS:
            process = self.start(f"fuzz --seconds 100000 --jobs 2 --junit {number.name}")
            self.interrupt(process, number, lambda p=process: len(members_of_session(p.pid)) >= 3)
            self.assertIn("</testsuites>", (self.folder / number.name).read_text())

    def test_a_target_and_its_children_end_too(self):
        for command, number in [("run model.toml", signal.SIGINT), ("fuzz", signal.SIGKILL)]:
            process = self.start(f"{command} {DEAF_TARGET}")
            self.interrupt(process, number, (self.folder / "asked").exists)
            (self.folder / "asked").unlink()

    def test_nohup_is_respected(self):
        process = self.start(ENDLESS_TRAINING, program=("nohup", PROGRAM), stdin=subprocess.DEVNULL)
        manifest = self.folder / "saved/manifest.json"
        self.wait_until(manifest.exists, process)
        process.send_signal(signal.SIGHUP)
        # The second save from now on began after the signal.
        epoch = json.loads(manifest.read_text())["position"]["epoch"] + 2
        self.interrupt(
            process,
            signal.SIGTERM,
            lambda: json.loads(manifest.read_text())["position"]["epoch"] >= epoch,
        )

    def test_a_job_keeps_its_status_under_a_parent_that_ignores_children(self):
        scenario = Path("fixtures/scenarios/mch-light.toml").resolve()
        line = f"run {shlex.quote(str(scenario))} --world 2 --backend mpi"
        line += " --inject mch-global-size-from-local"
        self.shardsim(*shlex.split(line), status=1)  # Skips where there is no MPI.
        process = self.start(line, preexec_fn=lambda: signal.signal(signal.SIGCHLD, signal.SIG_IGN))
        self.assertEqual(process.wait(300), 1)

    def test_a_closed_pipe_is_a_failure_after_the_files_are_whole(self):
        reader, writer = os.pipe()
        os.close(reader)
        process = self.start("run model.toml --record record --save saved", stdout=writer)
        os.close(writer)
        self.assertEqual(process.wait(300), -signal.SIGPIPE)
        self.assertEqual(len(json.loads((self.folder / "record").read_text())["steps"]), 4)
        self.assertEqual(self.spare_files(), set())

    def test_a_conversion_in_python_leaves_no_draft(self):
        script = self.write(
            "convert.py",
            "import pathlib, time\nfrom shardsim.bridge.atomic import new_directory\n"
            "with new_directory(pathlib.Path('out')) as draft:\n"
            "    (draft / 'part').touch()\n    while True: time.sleep(0.01)\n",
        )
        before = sorted(os.listdir(self.folder))
        for number in SIGNALS:
            process = self.start(script, program=(sys.executable, "-B"), stderr=subprocess.DEVNULL)
            self.interrupt(process, number, lambda: any(self.folder.glob(".*/part")))
            self.assertEqual(sorted(os.listdir(self.folder)), before)
