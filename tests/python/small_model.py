"""A folder with a small model.toml and ratings.csv, and commands that run in it."""

import os
import resource
import shlex
import subprocess

from command_case import PROGRAM, CommandCase

MODEL = """[[tables]]
name = "user"
num_embeddings = 50
embedding_dim = 4

[[tables]]
name = "movie"
num_embeddings = 90
embedding_dim = 4
"""


def ratings(count):
    rows = (f"{n % 41},{n * n % 83},{1 + n % 5}.0,{n}\n" for n in range(count))
    return "userId,movieId,rating,timestamp\n" + "".join(rows)


class SmallModelCase(CommandCase):
    def setUp(self):
        super().setUp()
        self.write("model.toml", MODEL)
        self.write("ratings.csv", ratings(300))

    def line(self, line, status=0):
        return self.shardsim(*shlex.split(line), status=status)

    def attempt(self, line, limits=None, environment=None, stdout=subprocess.PIPE):
        """Runs a line under these resource limits, however it ends."""

        def lower_limits():
            for kind, most in (limits or {}).items():
                resource.setrlimit(kind, (most, most))

        return subprocess.run(
            [PROGRAM, *shlex.split(line)],
            cwd=self.folder,
            env=os.environ | (environment or {}),
            preexec_fn=lower_limits,
            stdout=stdout,
            stderr=subprocess.PIPE,
            text=True,
        )

    def files(self):
        """Every file's contents, hidden ones too."""
        paths = (path for path in self.folder.rglob("*") if path.is_file())
        return {str(path.relative_to(self.folder)): path.read_bytes() for path in paths}

    def needs_mpi(self):
        self.line("run model.toml --backend mpi --metadata-only --world 1")
