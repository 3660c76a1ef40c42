"""Replaces e-mail addresses and secret keys. It goes by their usual forms, so it is no guarantee."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

_NAME = "[\\w\u00c0-\u024f.%+-]"  # In Chinese, no space comes before an address.
_HOST = r"(?!self\.)(?:[a-zA-Z\d-]{1,63}\.){1,8}(?!(?:png|jpe?g|gif|svg|webp)\b)[a-zA-Z]{2,24}\b"
_EMAIL = f"(?<!{_NAME})(?!git@){_NAME}+(?:@|%40){_HOST}"
_LABEL = r"(?P<label>(?i:key|secret|token|password)[\"']?\s?[:=]\s?[\"']?|Bearer )"
_KEYS = (
    r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY[A-Z ]{0,6}-----(?:[^-]|-(?!----)){0,8192}-----END [A-Z ]{1,40}-----",
    r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY[A-Z ]{0,6}-----[\w+/=\s]*",  # The document was cut within it.
    r"(?m:^(?:[A-Za-z\d+/=]{1,76}\n){1,128}-----END [A-Z ]{0,20}PRIVATE KEY[A-Z ]{0,6}-----)",
    r"\b(?:AKIA|ASIA)[A-Z\d]{16}\b",  # AWS
    r"\b(?:gh[pousr]_|hf_|[sr]k_live_|npm_)[A-Za-z\d]{24,}",  # GitHub, Hugging Face, Stripe, npm
    r"\b(?:github_pat_|glpat-|xox[abprs]-|sk-|AIza)(?=[\w-]{0,200}[A-Z])[\w-]{20,}",  # GitLab, Slack, OpenAI, Google
    r"(?<![\w-])eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]{8,}",  # A JSON Web Token
    _LABEL + r"(?=[A-Za-z+/_-]{0,40}\d)(?![a-z\d]+_[a-z\d_]*\b)[\w+/=-]{20,}",  # But no name_in_code
)
_PATTERNS = {"emails": re.compile(_EMAIL, re.ASCII), "keys": re.compile("|".join(_KEYS), re.ASCII)}
_REPLACEMENTS = {"emails": "email@example.com", "keys": r"\g<label><KEY>"}
MASKS = tuple(_PATTERNS)


def masked(value: Any, kinds: Iterable[str], counts: Counter[str]) -> Any:
    """A text, or a row with all its texts masked. `counts` is raised for each replacement."""
    if isinstance(value, dict):
        return {name: masked(item, kinds, counts) for name, item in value.items()}
    if isinstance(value, list):
        return [masked(item, kinds, counts) for item in value]
    for kind in kinds if isinstance(value, str) else ():
        value, n_found = _PATTERNS[kind].subn(_REPLACEMENTS[kind], value)
        counts[kind] += n_found
    return value
