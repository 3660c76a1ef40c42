"""Runs any model: ranks, devices, the optimizer, checkpoints, signals, metrics and flags. It knows no architecture."""
