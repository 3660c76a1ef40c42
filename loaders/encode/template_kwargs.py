"""Variables for a chat template, such as Qwen3's `enable_thinking`.

Those of the setting are stored in the template, as defaults. So a checkpoint and its exports prompt as training did,
and a later setting, a row or a caller of transformers can still give another value.
"""

import re
from json import dumps, loads
from string import Template
from typing import Any

from loaders.encode.templates import variables_read
from loaders.read.values import decoded
from runtime.console import UserError

# The renderer, the prelude and the lines below set these.
_RESERVED = frozenset([
    "messages", "tools", "add_generation_prompt", "bos_token", "eos_token", "pad_token", "raise_exception",
    "strftime_now", "prelude", "thought_key", "text_in", "null",
])  # fmt: skip
# A value is written as JSON, which Jinja reads as a literal on one line once it knows `null`.
_HEADING = "{#- stockpot: the defaults that template_kwargs gave. #}{% set null = none %}\n"
_DEFAULT = Template("{%- if $name is not defined or $name is none %}{% set $name = $value %}{% endif %}\n")
_STORED_DEFAULT = re.compile(r"\{%- if (\w+) is not defined or \1 is none %\}\{% set \1 = (.*) %\}\{% endif %\}\n")


def parse_template_kwargs(given: str) -> dict[str, Any]:
    values = decoded(given)
    try:
        dumps(values, ensure_ascii=False, allow_nan=False).encode()
    except (TypeError, ValueError):
        values = None
    if not isinstance(values, dict):
        example = """--template_kwargs='{"enable_thinking": false}'"""
        raise UserError(f"--template_kwargs is not a JSON object: write it as in {example}, with the quotes.")
    if reserved := sorted(_RESERVED.intersection(values)):
        raise UserError(f"--template_kwargs cannot set `{reserved[0]}`, which stockpot sets itself: leave it out.")
    return values


def settable_variables(template: str) -> frozenset[str]:
    return variables_read(split_defaults(template)[0]) - _RESERVED


def with_defaults(template: str, values: dict[str, Any]) -> str:
    """For a template with no prelude and no defaults. The names must be among its settable variables."""
    lines = [_DEFAULT.substitute(name=name, value=dumps(values[name], ensure_ascii=False)) for name in sorted(values)]
    return _HEADING + "".join(lines) + template if lines else template


def split_defaults(template: str) -> tuple[str, dict[str, Any]]:
    """The template without its defaults, and their values. If someone has edited them past JSON, they stay in it."""
    before, _, rest = template.partition(_HEADING)
    values = {}
    while line := _STORED_DEFAULT.match(rest):
        try:
            values[line[1]] = loads(line[2])
        except (ValueError, RecursionError):
            return template, {}
        rest = rest[line.end() :]
    return before + rest, values
