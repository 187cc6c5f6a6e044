"""shardsim timed beside its peers. bench/compare runs it."""
