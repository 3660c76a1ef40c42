"""Renders a model's chat template in a sandbox, as transformers does."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime
from json import dumps
from typing import Any

from jinja2 import TemplateError, ext, meta, nodes, pass_context, runtime, sandbox, utils

from loaders.read.values import BadRow
from runtime.console import UserError

_MAX_RENDERED_CHARS = 2**27
_MAX_TEMPLATE_STEPS = 2**20  # a few seconds' work
_DICT_METHODS = frozenset(dir(dict))
_LOOP_FIELDS = frozenset(["first", "last", "index", "index0", "length", "previtem", "nextitem"])

OTHER_TEMPLATE = "give sft.py another with --chat_template=FILE, or --chat_template=chatml"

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


class _OverLimit(Exception):
    """The template's own fault, so that skipping the row would not help."""


class _BoundedSandbox(sandbox.ImmutableSandboxedEnvironment):
    """Adds limits on time and memory to Jinja's sandbox, which only blocks access to the system."""

    intercepted_binops = frozenset(["*", "**"])
    steps_left = 0.0

    def spend(self, size: float = 0) -> None:
        """Counts a step that makes something of this size."""
        self.steps_left -= 1 + size / 4096
        if size > _MAX_RENDERED_CHARS:
            raise _OverLimit(f"makes a text or number of over {_MAX_RENDERED_CHARS:,}")
        if self.steps_left < 0:
            raise _OverLimit(f"takes over {_MAX_TEMPLATE_STEPS:,} steps")

    def getattr(self, value: Any, name: str) -> Any:
        """Short cuts for `message.role` and `loop.last`, on which Jinja's checks take most of a rendering's time."""
        if type(value) is runtime.LoopContext and name in _LOOP_FIELDS:
            return getattr(value, name)
        if type(value) is utils.Namespace and not name.startswith("_") and hasattr(value, name):
            return getattr(value, name)
        if type(value) is dict and name not in _DICT_METHODS:
            return value[name] if name in value else self.undefined(obj=value, name=name)
        return super().getattr(value, name)

    def getitem(self, value: Any, key: Any) -> Any:
        if type(value) is dict and type(key) is str and key not in _DICT_METHODS:
            return value[key] if key in value else self.undefined(obj=value, name=key)
        return super().getitem(value, key)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if type(obj) is str:  # none of its public methods changes it
            return not attr.startswith("_")
        return super().is_safe_attribute(obj, attr, value)

    def call(self, context: Any, function: Any, /, *arguments: Any, **options: Any) -> Any:
        self.spend(max((len(value) for value in arguments if isinstance(value, (str, list))), default=0))
        return super().call(context, function, *arguments, **options)

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        self.spend(_size_of(left) * _size_of(right) if operator == "*" else _size_of(left) ** min(right, 64))
        return super().call_binop(context, operator, left, right)

    def concat(self, pieces: Iterable[str]) -> str:
        kept = []
        n_chars = 0
        for piece in pieces:
            kept.append(piece)
            n_chars += len(piece)
            if n_chars > _MAX_RENDERED_CHARS:
                break
        self.spend(n_chars)
        return "".join(kept)

    def parse_counted(self, source: str) -> nodes.Template:
        """Makes each loop iteration and assignment count as a step. A value can only grow through those or a call."""
        tree = self.parse(source)
        for node in list(tree.find_all((nodes.For, nodes.Assign, nodes.Const))):
            if isinstance(node, nodes.For):
                node.body.insert(0, nodes.ExprStmt(nodes.Filter(nodes.Const(0), "counted", [], [], None, None)))
            elif isinstance(node, nodes.Assign):
                node.node = nodes.Filter(node.node, "counted", [], [], None, None)
            elif isinstance(node, nodes.Const) and _size_of(node.value) > _MAX_RENDERED_CHARS:
                _raise(f"it names a number above {_MAX_RENDERED_CHARS:,}")
        return tree.set_environment(self)  # type: ignore[return-value]


@pass_context  # or Jinja would compute it once, when it compiles
def _counted(context: Any, value: Any) -> Any:
    context.environment.spend(len(value) if isinstance(value, (str, list)) else 0)
    return value


def _size_of(value: Any) -> float:
    if isinstance(value, int):
        return abs(value)
    return len(value) if isinstance(value, str | list | tuple) else 0


def _environment(date: str = "") -> _BoundedSandbox:
    environment = _BoundedSandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, ext.loopcontrols])
    environment.filters["tojson"] = lambda value, ensure_ascii=False, **options: dumps(
        value, ensure_ascii=ensure_ascii, default=str, **options
    )
    environment.filters["counted"] = _counted
    now = datetime.fromisoformat(date) if date else datetime.now()
    environment.globals |= {"raise_exception": _raise, "strftime_now": now.strftime}
    return environment


@contextmanager
def _refusing_broken() -> Iterator[None]:
    try:
        yield
    except (TemplateError, SyntaxError, ValueError, RecursionError) as error:
        raise UserError(f"the chat template is broken ({error}): fix it, or {OTHER_TEMPLATE}.") from None


def variables_read(source: str) -> frozenset[str]:
    """Those that the template may take from its caller."""
    with _refusing_broken():
        return frozenset(meta.find_undeclared_variables(_environment().parse_counted(source)))


def compile_template(source: str, date: str = "", **constants: str | None) -> Callable[..., str]:
    """A function from the template's variables to its text. It raises BadRow if the template refuses them."""
    environment = _environment(date)
    with _refusing_broken():
        template = environment.from_string(environment.parse_counted(source), {k: v for k, v in constants.items() if v})
    template.globals = dict(template.globals)  # each rendering copies them, and from a ChainMap that is slow

    def render(**variables: Any) -> str:
        environment.steps_left = _MAX_TEMPLATE_STEPS
        try:
            return template.render(**variables)
        except _OverLimit as error:
            raise UserError(f"the chat template {error}: fix it, or {OTHER_TEMPLATE}.") from None
        except Exception as error:  # a template can fail in any way that Python can
            raise BadRow(f"the chat template refuses it ({str(error)[:120]})") from None

    return render
