"""Tests of the work with TorchRec's files and behaviour that need no torch."""
