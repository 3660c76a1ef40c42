"""Only for copies of the released cpt.py and sft.py, which import these two names from here."""

from evals.probes import read_probes, score_probes  # noqa: F401
