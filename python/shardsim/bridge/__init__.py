"""Carries models, plans and checkpoints between TorchRec and shardsim."""
