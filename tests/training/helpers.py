"""Test data and helpers for the subjects in this folder."""

import numpy as np


def documents(seed, seq_len):
    """Positions that restart at random places."""
    cuts = np.unique([0, *np.random.default_rng(seed).integers(seq_len, size=seed), seq_len])
    return np.concatenate([np.arange(length) for length in np.diff(cuts)])
