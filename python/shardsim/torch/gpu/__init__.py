"""Runs a script for GPUs on the CPU, and follows the devices that it would use."""
