"""shardsim's Python side. Importing it does not import torch."""
