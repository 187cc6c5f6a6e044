"""`--target torchrec`: real DistributedModelParallel behind the target protocol."""
