"""Measurements of speed and memory, each run as `python -m bench.NAME`."""
