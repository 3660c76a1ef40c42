"""Renders a model's chat template in a sandbox, as transformers does."""

from collections.abc import Callable
from datetime import datetime
from json import dumps
from typing import Any

from jinja2 import TemplateError, ext, nodes, sandbox

from core import UserError
from loaders.shapes import BadRow

_MAX_RENDERED_CHARS = 2**27

# For a model that has no template of its own. Tools are written in the manner of Hermes and Qwen.
CHATML = r"""
{%- if tools %}{{ '<|im_start|>system\n<tools>\n' + tools | tojson + '\n</tools><|im_end|>\n' }}{% endif %}
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\n' + (message.content or '') }}
    {%- for call in message.tool_calls or [] %}
        {{- '\n' if message.content or not loop.first else '' }}
        {{- '<tool_call>\n' + call.function | tojson + '\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}
""".strip()


class _GenerationTag(ext.Extension):
    """Accepts {% generation %}. Few templates have it, so responses are found without it."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _raise(message: str) -> None:
    raise TemplateError(message)


def compile_template(source: str, **constants: str | None) -> Callable[..., str]:
    """A function from the template's variables to its text. It raises BadRow if the template refuses them."""
    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, ext.loopcontrols]
    )
    environment.filters["tojson"] = lambda value, ensure_ascii=False, **options: dumps(
        value, ensure_ascii=ensure_ascii, **options
    )
    environment.globals |= {"raise_exception": _raise, "strftime_now": lambda style: datetime.now().strftime(style)}
    try:
        template = environment.from_string(source, {name: value for name, value in constants.items() if value})
    except TemplateError as error:
        raise UserError(f"the model's chat template is broken ({error}): mend it, or give --format=plain.") from None

    def render(**variables: Any) -> str:
        pieces, n_chars = [], 0
        try:
            for piece in template.generate(**variables):
                pieces.append(piece)
                if (n_chars := n_chars + len(piece)) > _MAX_RENDERED_CHARS:
                    _raise(f"its output is over {_MAX_RENDERED_CHARS:,} characters")
        except Exception as error:  # a template can fail in any way that Python can
            raise BadRow(f"the chat template refuses it ({str(error)[:120]})") from None
        return "".join(pieces)

    return render
