"""Usage: run.py [FILE_PATTERN [NAME_PATTERN...]]

Runs the tests of this folder, several at once, in processes forked after one import of TorchRec.
`python -m unittest discover` runs the same tests, more slowly.
"""

import os
import sys
import tempfile
import time
import unittest
from pathlib import Path

import forked_python

# Ranks often wait for each other, so one job for each core would leave the cores idle at times.
JOBS = len(os.sched_getaffinity(0)) + 1


def tests_in(suite):
    for each in suite:
        yield from tests_in(each) if isinstance(each, unittest.TestSuite) else [each]


def jobs_of(suite):
    """Lists of tests by name. Those of a class stay together if they share its setUpClass."""
    jobs = {}
    for test in tests_in(suite):
        shares = type(test).setUpClass.__func__ is not unittest.TestCase.setUpClass.__func__
        jobs.setdefault(test.id().rpartition(".")[0] if shares else test.id(), []).append(test)
    return jobs


def run_job(tests, log):
    os.dup2(log.fileno(), 1)
    os.dup2(log.fileno(), 2)
    result = unittest.TextTestRunner(verbosity=2).run(unittest.TestSuite(tests))
    return int(not result.wasSuccessful() or bool(result.skipped) or result.testsRun != len(tests))


def run_jobs(jobs):
    """Returns the names of those that failed."""
    waiting, running, failed = list(jobs), {}, []
    while waiting or running:
        while waiting and len(running) < JOBS:
            name, log = waiting.pop(0), tempfile.TemporaryFile()  # noqa: SIM115
            running[forked_python.fork(run_job, jobs[name], log)] = (name, log, time.monotonic())
        pid, status = os.wait()
        name, log, start = running.pop(pid)
        print(f"{'FAILED' if status else 'ok':6} {time.monotonic() - start:5.1f} s  {name}")
        with log:
            if status:
                failed.append(name)
                log.seek(0)
                print(log.read().decode(errors="replace"))
    return failed


def main(file_pattern="test_*.py", *name_patterns):
    start = time.monotonic()
    with forked_python.serving():
        loader = unittest.TestLoader()
        loader.testNamePatterns = [f"*{each}*" for each in name_patterns] or None
        jobs = jobs_of(loader.discover(str(Path(__file__).parent), file_pattern))
        failed = run_jobs(jobs)
    if failed or not jobs:
        return f"FAILED: {', '.join(failed) or 'no test was found'}"
    print(f"{sum(map(len, jobs.values()))} tests passed in {time.monotonic() - start:.0f} s")
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
