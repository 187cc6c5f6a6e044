"""The Python side of `shardsim launch`: it forks the ranks, and reports their calls."""
