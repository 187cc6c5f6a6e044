"""Which edits are made, where, and how they are drawn."""

import unittest
from collections import Counter
from pathlib import Path

from mutation.campaign import Ending, judge
from mutation.mutants import all_mutants, draw, mutants_of
from mutation.scratch import includers_of

ROOT = Path(__file__).resolve().parents[2]


def mutants_in(body, name="f"):
    lines = "".join(f"  {line}\n" for line in body.split("\n"))
    return list(mutants_of("a.cpp", f"namespace n {{\nvoid {name}() {{\n{lines}}}\n}}\n"))


def edits_of(body, name="f"):
    return {mutant.after.strip() for mutant in mutants_in(body, name)}


class Edits(unittest.TestCase):
    def test_each_kind_is_made(self):
        self.assertEqual(
            {(m.kind, m.after.strip()) for m in mutants_in("x = a < b + 1;")},
            {
                ("comparison", "x = a <= b + 1;"),
                ("operator", "x = a < b - 1;"),
                ("constant", "x = a < b + 0;"),
                ("constant", "x = a < b + 2;"),
                ("statement", ";"),
            },
        )

    def test_brackets_pointers_names_comments_and_strings_are_not_operators(self):
        self.assertEqual(edits_of('const std::vector<int32_t>* v = g("a + 1");  // b < 2'), set())

    def test_declarations_returns_and_parts_of_statements_are_not_dropped(self):
        for body in ("Range r;", "std::vector<int> v(n);", "return x;", "g(a,\n  b);"):
            self.assertEqual(edits_of(body), set(), body)

    def test_a_mutant_changes_its_own_line_only(self):
        text = "void f() {\n  g();\n  g();\n}\n"
        first, second = mutants_of("a.cpp", text)
        self.assertEqual(second.applied_to(text), "void f() {\n  g();\n  ;\n}\n")
        self.assertNotEqual(first.id, second.id)

    def test_an_id_outlasts_edits_elsewhere(self):
        self.assertEqual(mutants_in("g();")[0].id, mutants_in("h();\ng();")[1].id)


class Scope(unittest.TestCase):
    def test_refusals_and_hints_are_left_out(self):
        for body in (
            "SHARDSIM_ASSERT(a < 1 &&\n                b < 2);",
            "if (a < 1) {\n  throw Error(a + 1);\n}",
            "if (a < 1) return;\nthrow Error();",
            "v.reserve(n + 1);",
            "if (i + kPrefetchDistance < n) g(i);",
        ):
            self.assertEqual(edits_of(body), set(), body)
        self.assertEqual(edits_of("g();", name="require_fit"), set())

    def test_what_follows_a_refusal_is_not(self):
        self.assertEqual(edits_of("if (a < 1) throw Error();\ng();"), {";"})

    def test_prefetching_rows_into_a_cache_is_no_hint(self):
        self.assertEqual(edits_of("embeddings->prefetch(stream, context);"), {";"})


class Library(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.mutants = all_mutants(ROOT)

    def test_every_part_is_drawn_from(self):
        folders = {Path(mutant.file).parent.name for mutant in draw(self.mutants, 1, 300)}
        parts = "shardsim plan collision embedding sharded train comm kernels cpu cuda lookup"
        self.assertEqual(folders, set(parts.split()))

    def test_a_mutated_header_goes_into_both_kernels_that_include_it(self):
        units = includers_of(ROOT / "src/shardsim/kernels/cpu/fused_rows-inl.h")
        names = [unit.name for unit in units]
        self.assertEqual(names, ["fused_backward_simd.cpp", "fused_forward_simd.cpp"])

    def test_a_seed_decides_the_draw_and_a_longer_one_extends_it(self):
        self.assertEqual(draw(self.mutants, 1, 20), draw(self.mutants[::-1], 1, 40)[:20])
        self.assertNotEqual(draw(self.mutants, 1, 20), draw(self.mutants, 2, 20))

    def test_a_line_with_many_edits_is_no_likelier_than_one_with_few(self):
        mutants = mutants_in("g();\nx = 1 + 2 + 3 + 4 + 5;")
        lines = Counter(draw(mutants, seed, 1)[0].line for seed in range(400))
        self.assertGreater(min(lines.values()), 160)


class Outcomes(unittest.TestCase):
    def test_an_error_before_any_case_kills(self):
        ending = Ending(status=1, output='{"error": {"kind": "invariant"}}', errors="")
        result = judge(mutants_in("g();")[0], ending, {})
        self.assertEqual((result.outcome, result.detail), ("killed", "error"))
