"""Work that cannot fit is refused first, work that can is not, and work that runs out says so."""

import resource

from small_model import SmallModelCase

MIB = 2**20
TRAIN = "train model.toml --data ratings.csv"
HUGE = "--set tables.user.num_embeddings=1000000000000"
FLAT = f"{HUGE} --set tables.user.storage=flat"


class MemoryTest(SmallModelCase):
    def within(self, mib, line):
        return self.attempt(line, environment={"SHARDSIM_MEMORY_MIB": str(mib)})

    def assert_says(self, done, *phrases):
        self.assertEqual(done.returncode, 3, done.stderr)
        for phrase in phrases:
            self.assertIn(phrase, " ".join(done.stderr.split()))

    def needs_plain_build(self):
        if self.attempt("plan model.toml", {resource.RLIMIT_AS: 2048 * MIB}).returncode != 0:
            self.skipTest("this build takes far more memory than usual, as under a sanitizer")

    def test_a_refusal_comes_first_and_names_the_largest_part(self):
        self.write(
            "flat.toml",
            self.files()["model.toml"].decode().replace("50", '1000000000000\nstorage = "flat"'),
        )
        before = self.files()
        for line, remedy in [
            (f"run model.toml {FLAT} --save saved", 'storage = "sparse"'),
            ("run model.toml --world 2,60000", "--metadata-only"),
            ("run model.toml --set batch_size=16000000", "smaller batch_size"),
            (f"run model.toml {HUGE} --steps 1000000000", "fewer steps"),
            ("run model.toml --steps 1000000000 --record record", "leave out --record"),
            ("run model.toml --world 2000 --backend mpi --metadata-only", "--backend sim"),
            (f"{TRAIN} {FLAT} --logdir logs", 'storage = "sparse"'),
            (f"{TRAIN} --world 64 --set model.over_arch_layer_sizes=[9000,9000,1]", "narrower"),
            ("analyze ratings.csv --metric seqlen --out out --world 1024 --backend mpi", "fewer"),
            ("fuzz --around flat.toml", "smaller model"),
            ("fuzz --world 60000", "smaller --world"),
        ]:
            with self.subTest(line):
                self.assert_says(self.within(2048, line), "needs at least", remedy)
                self.assertEqual(self.files(), before)

    def test_the_machines_own_memory_is_the_usual_bound(self):
        line = f"run model.toml {FLAT} --set tables.user.embedding_dim=4096"
        self.assert_says(self.attempt(line), "needs at least")

    def test_the_layouts_of_many_ranks_are_not_refused_where_they_fit(self):
        self.needs_plain_build()
        done = self.within(90, "run model.toml --world 12000 --metadata-only")
        self.assertEqual(done.returncode, 0, done.stderr)

    def test_what_a_refusal_advises_fits(self):
        for line in [
            f"run model.toml {HUGE}",
            "run model.toml --set batch_size=16000000 --metadata-only",
            # The file is shorter than one batch.
            "run model.toml --set batch_size=16000000 --data ratings.csv",
            f"{TRAIN} --set batch_size=16000000",
        ]:
            self.assertEqual(self.within(2048, line).returncode, 0, line)

    def test_a_run_that_keeps_growing_is_stopped(self):
        self.needs_plain_build()
        # The rows that a remapper gives out are not estimated.
        remapped = "--set tables.user.managed_collision.kind=mpzch --set batch_size=256"
        line = f"run model.toml {HUGE} {remapped} --set tables.user.embedding_dim=256 --steps 1000"
        self.assert_says(self.within(64, line), "this work holds", "fewer steps")

    def test_commands_without_an_estimate_are_stopped_and_say_what_to_change(self):
        # Reading ahead holds this line before the first look at the memory.
        self.write("ids.csv", "id,note\n1," + "x" * 4 * MIB + "\n" + "2,y\n" * 2000)
        before = self.files()
        for line, remedy in [
            ("tune-zch ids.csv --out tuned.toml", "fewer --slots"),
            ("analyze ids.csv --metric id_frequency --out out", "--num-embeddings"),
        ]:
            with self.subTest(line):
                self.assert_says(self.within(1, line), "out of memory", remedy)
                self.assertEqual(self.files(), before)

    def test_a_bad_setting_is_bad_input(self):
        for text in ["0", "-1", "4G"]:
            done = self.within(text, "run model.toml")
            self.assertEqual(done.returncode, 2)
            self.assertIn("SHARDSIM_MEMORY_MIB cannot be", done.stderr)

    def test_ulimit_counts_the_ranks_stacks(self):
        self.needs_plain_build()
        for kind, name in [(resource.RLIMIT_AS, "ulimit -v"), (resource.RLIMIT_DATA, "ulimit -d")]:
            done = self.attempt("run model.toml --world 600 --metadata-only", {kind: 512 * MIB})
            self.assert_says(done, name, "stacks", "fewer ranks")

    def test_an_allocation_that_fails_is_an_error_wherever_it_is(self):
        self.needs_plain_build()
        # The ids of a file are not estimated.
        self.write("ids.csv", "user,movie,label\n" + "".join(f"{n},{n},1\n" for n in range(20000)))
        wide = f"--data ids.csv {HUGE} --set tables.*.embedding_dim=2048"
        for mib in [24, 40, 56, 72]:
            for line in [
                f"run model.toml {wide} --steps 1000",
                f"run model.toml {wide} --set batch_size=4000 --set pipeline=prefetch",
            ]:
                with self.subTest(line, mib=mib):
                    self.assert_says(
                        self.attempt(line, {resource.RLIMIT_DATA: mib * MIB}), "memory"
                    )
