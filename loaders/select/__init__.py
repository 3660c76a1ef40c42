"""Decides what is trained on: what is held out, what is a copy, and what would give validation or a task away."""
