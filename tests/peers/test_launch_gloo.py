"""launch against real gloo: equal values for legal programs, and a finding for each mistake.

LAUNCH_SEED and LAUNCH_PROGRAMS choose other and more programs.
"""

import json
import os
import re
import runpy
import subprocess
import sys

import forked_python
import random_collectives
import torch
import torch.distributed as dist
from launch_case import PROGRAM, ROOT, LaunchCase

SEED = int(os.environ.get("LAUNCH_SEED", 0))
COUNT = int(os.environ.get("LAUNCH_PROGRAMS", 40))

# Each call with dense, transposed and strided buffers. Where launch has no finding, gloo must give
# its values, and where it has one, gloo must raise or give other values than for contiguous ones.
LAYOUTS = """
call, kinds = sys.argv[1:]
def make(kind, rows, base):
    plain = torch.arange(rows * 3.0).view(rows, 3) + base + 100 * rank
    if kind == "strided":
        return torch.stack([plain, -plain], -1)[..., 0]
    if kind in ("images", "channels_last"):
        images = plain[..., None, None] + torch.arange(4).view(2, 2) / 4
        return images if kind == "images" else images.contiguous(memory_format=torch.channels_last)
    return plain.t().contiguous().t() if kind == "transposed" else plain
def run(inward, outward):
    source = lambda rows=2, base=0: make(inward, rows, base)
    target = lambda rows=2: make(outward, rows, 0.5)
    one, whole, many = target(), target(4), [target(), target()]
    sources, own = [source(), source(2, 9)], source() if rank == 0 else target()
    arguments, result = {
        "all_reduce": ((own,), [own]),
        "broadcast": ((own, 0), [own]),
        "all_gather": ((many, source()), many),
        "all_gather_into_tensor": ((whole, source()), [whole]),
        "gather": ((source(), None if rank else many), [] if rank else many),
        "scatter": ((one, None if rank else sources), [one]),
        "reduce_scatter": ((one, sources), [one]),
        "reduce_scatter_tensor": ((one, source(4)), [one]),
        "all_to_all": ((many, sources), many),
        "all_to_all_single": ((whole, source(4)), [whole]),
    }[call]
    getattr(dist, call)(*arguments)
    return [each.tolist() for each in result]
usual = "images" if "channels_last" in kinds else "plain"
print(run(usual, usual) == run(*kinds.split()))
"""

COMPLEX = """
one, many = torch.full([2], 1 + 2j), [torch.full([2], 3j) for _ in range(2)]
calls = [("gather", one, None if rank else many)]
for op in dist.ReduceOp.SUM, dist.ReduceOp.PRODUCT, dist.ReduceOp.MAX:
    calls += [("reduce", one.clone(), 0, op), ("reduce_scatter", one, many, op)]
for name, *arguments in calls:
    try:
        getattr(dist, name)(*arguments)
        print(name, one.tolist())
    except RuntimeError:
        print(name, "raises")
"""

# Each prints whether its result is that of contiguous tensors. `last` makes one channels-last.
FORMATS = """
def images(*shape):
    return torch.arange(float(torch.Size(shape).numel())).view(shape) + 1000 * rank
def run(last):
    on_rank_0 = last if rank == 0 else torch.Tensor.contiguous
    one_image = images(4, 5, 3).permute(2, 0, 1).unsqueeze(0)
    to_rank_0 = [1 - rank] * 2, [1, 0]
    call, output, *rest = {
        "a2a": ("all_to_all_single", last(images(2, 3, 4, 5)), last(images(2, 3, 4, 5))),
        "a2a, ranks differ": (
            "all_to_all_single", on_rank_0(images(2, 3, 4, 5)), on_rank_0(images(2, 3, 4, 5))),
        "a2a, reshaped": ("all_to_all_single", last(images(2, 6, 4, 5)), last(images(4, 3, 4, 5))),
        "a2a, one empty": (
            "all_to_all_single", last(images(2 - 2 * rank, 3, 4, 5)), last(one_image.contiguous()),
            *to_rank_0),
        "a2a, permuted image": (
            "all_to_all_single", last(images(2 - 2 * rank, 3, 4, 5)),
            one_image.contiguous() if last is torch.Tensor.contiguous else one_image, *to_rank_0),
        "rs": ("reduce_scatter_tensor", images(1, 3, 4, 5), last(images(2, 3, 4, 5))),
        "rs, ranks differ": (
            "reduce_scatter_tensor", images(1, 3, 4, 5), on_rank_0(images(2, 3, 4, 5))),
    }[sys.argv[1]]
    getattr(dist, call)(output, *rest)
    return output.tolist()
expected = run(torch.Tensor.contiguous)
print(run(lambda tensor: tensor.contiguous(memory_format=torch.channels_last)) == expected)
"""


class Gloo(LaunchCase):
    def on_gloo(self, world, script, *arguments):
        """Each rank's output, or None if it failed."""

        def run_rank(rank):
            os.dup2(os.open(self.folder / f"out{rank}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 1)
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"
            start = dist.init_process_group
            meeting = dist.FileStore(str(self.folder / "store"), world)
            dist.init_process_group = lambda name: start(
                name, store=meeting, rank=rank, world_size=world
            )
            sys.argv = [script, *map(str, arguments)]
            runpy.run_path(script, run_name="__main__")
            # No rank may leave before its peers are done. Gloo's barrier would at times raise the
            # error of an earlier call again, although the script has caught it.
            if dist.is_initialized():
                dist.all_reduce(torch.zeros(1))

        (self.folder / "store").unlink(missing_ok=True)
        pids = [forked_python.fork(run_rank, rank) for rank in range(world)]
        statuses = [os.waitpid(pid, 0)[1] for pid in pids]
        outputs = [(self.folder / f"out{rank}").read_text() for rank in range(world)]
        return None if any(statuses) else outputs

    def launched(self, world, *words):
        (run,) = json.loads(self.command("--json", "--world", world, *words).stdout)["runs"]
        return run

    def test_legal_programs_give_the_same_values(self):
        for world in (2, 3, 4):
            for first in range(SEED + 1000 * world, SEED + 1000 * world + COUNT, 10):
                words = [random_collectives.__file__, first, 10]
                run = self.launched(world, "--schedule-seed", first // 10, *words)
                self.assertEqual(run["verdict"], "pass", run["findings"])
                ours = [each["stdout"].splitlines() for each in run["outputs"]]
                self.assertEqual(ours, [each.splitlines() for each in self.on_gloo(world, *words)])
                self.assertGreaterEqual(len(ours[0]), 10)

    def test_each_planted_mistake_is_caught(self):
        for number, (mistake, (_, checks)) in enumerate(random_collectives.MISTAKES.items()):
            for seed in range(SEED + 100 * number, SEED + 100 * number + COUNT // 10):
                words = ["--schedule-seed", seed, random_collectives.__file__, seed, 1, mistake]
                run = self.launched(2 + seed % 3, *words)
                self.assertEqual(run["verdict"], "fail", run["replay"])
                self.assertIn(run["findings"][0]["check"], checks, run["findings"])
                self.assertEqual(
                    run["findings"][0]["where"][0]["file"], random_collectives.__file__
                )

    def test_a_layout_is_a_finding_exactly_where_gloo_gets_it_wrong(self):
        self.write(LAYOUTS)
        script = str(self.folder / "train.py")
        calls = [
            line.split('"')[1] for line in LAYOUTS.splitlines() if line.startswith(" " * 8 + '"')
        ]
        for call in calls:
            for kinds in [
                "transposed plain",
                "transposed transposed",
                "strided plain",
                "plain strided",
                "channels_last images",
                "channels_last channels_last",
            ]:
                is_right = self.on_gloo(2, script, call, kinds) == ["True\n"] * 2
                run = self.launched(2, script, call, kinds)
                self.assertEqual(run["verdict"], "pass" if is_right else "fail", (call, kinds))
                if is_right:
                    self.assertEqual([each["stdout"] for each in run["outputs"]], ["True\n"] * 2)

    def test_memory_formats_are_a_finding_exactly_where_gloo_gets_them_wrong(self):
        self.write(FORMATS)
        script = str(self.folder / "train.py")
        for case in re.findall(r'^ {8}"(.*?)":', FORMATS, re.MULTILINE):
            is_right = self.on_gloo(2, script, case) == ["True\n"] * 2
            self.assertEqual(is_right, case in ("a2a", "a2a, one empty", "rs"), case)
            run = self.launched(2, script, case)
            self.assertEqual(run["verdict"], "pass" if is_right else "fail", case)
            if is_right:
                self.assertEqual([each["stdout"] for each in run["outputs"]], ["True\n"] * 2)

    def test_complex_tensors_raise_exactly_where_gloo_does(self):
        self.write(COMPLEX)
        script = str(self.folder / "train.py")
        ours = [each["stdout"] for each in self.launched(2, script)["outputs"]]
        self.assertEqual(ours, self.on_gloo(2, script))
        self.assertIn("gather raises", ours[0])


class KnownBugs(LaunchCase):
    def test_each_program_is_caught_and_passes_once_fixed(self):
        names = [each.name for each in (ROOT / "fixtures/programs").iterdir()]
        done = subprocess.run(
            [PROGRAM, "repro", *names], capture_output=True, text=True, check=False
        )
        self.assertEqual(done.returncode, 0, done.stdout + done.stderr)
        self.assertIn(f"{len(names)} of {len(names)} bugs caught", done.stdout)
