"""--backend mpi under a launcher that the program's MPI does not understand."""

from small_model import SmallModelCase

# Open MPI then starts a lone process without a daemon, and listens on loopback only.
ALONE = {
    "OMPI_MCA_ess": "singleton",
    "OMPI_MCA_ess_singleton_isolated": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "LSAN_OPTIONS": "detect_leaks=0",
}
SRUN = {"SLURM_STEP_ID": "0", "SLURM_PROCID": "0"}


class LauncherTest(SmallModelCase):
    def under(self, variables, line="run model.toml"):
        return self.attempt(f"{line} --backend mpi", environment=ALONE | variables)

    def test_a_world_smaller_than_the_launchers_is_refused(self):
        self.needs_mpi()
        mpich = {"PMI_RANK": "0", "PMI_SIZE": "3"}
        for variables, line, cause in [
            (mpich, "run model.toml", "PMI_SIZE=3"),
            (mpich, "train model.toml --data ratings.csv", "PMI_SIZE=3"),
            (mpich, "analyze ratings.csv --metric seqlen --out out", "PMI_SIZE=3"),
            (SRUN | {"SLURM_STEP_NUM_TASKS": "4"}, "run model.toml", "SLURM_STEP_NUM_TASKS=4"),
            ({"PMI_RANK": "2"}, "run model.toml", "PMI_RANK=2"),
        ]:
            with self.subTest(line, **variables):
                done = self.under(variables, line)
                self.assertEqual((done.returncode, done.stdout), (3, ""), done.stderr)
                self.assertIn(f"{cause}, but MPI's world has size 1", done.stderr)

    def test_the_innermost_launcher_counts(self):
        self.needs_mpi()
        done = self.under(SRUN | {"SLURM_STEP_NUM_TASKS": "4", "PMI_RANK": "0", "PMI_SIZE": "1"})
        self.assertEqual(done.returncode, 0, done.stderr)
