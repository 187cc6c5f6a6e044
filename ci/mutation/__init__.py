"""Mutation testing: what ci/mutate runs."""
