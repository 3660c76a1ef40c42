"""Brings the turns of OpenAI, ShareGPT, Gemini and Anthropic into the one form that chat templates take."""

from json import dumps
from typing import Any

from loaders.read.nulls import Settled, with_meant_nulls, without_nulls
from loaders.read.report import Report
from loaders.read.values import BadRow, EmptyRow, cell_text, decoded, is_blank, is_false

Message = dict[str, Any]

# Keys of a message, beside role, content, tool_calls and whatever the data brought for the template
THOUGHT = "reasoning_content"
NO_TARGET = "_no_target"  # on an assistant's turn that is only context. Its value is one of these:
IN_PROMPT = "in the prompt"
MARKED_BAD = "marked by the data"
GIVEN = "_given"  # on an assistant's turn that the prompt began: that beginning, which is no target
TRANSCRIPT = "_transcript"  # on a user's turn whose text is a whole dialogue: the turns of that

THOUGHT_KEYS = (THOUGHT, "thinking", "reasoning", "thought")
_ROLES = {
    "system": "system", "developer": "system", "user": "user", "human": "user", "prompter": "user",
    "assistant": "assistant", "gpt": "assistant", "chatgpt": "assistant", "model": "assistant", "bot": "assistant",
    "function_call": "assistant", "tool_call": "assistant",
    "tool": "tool", "function": "tool", "observation": "tool", "function_response": "tool", "ipython": "tool",
    "tool_response": "tool",
}  # fmt: skip
_SPEAKER_KEYS = ("role", "from", "sender")
_CONTENT_KEYS = ("content", "value", "parts", "text")
_WEIGHT_KEYS = frozenset(["weight", "train", "training", "loss", "loss_mask", "step_loss_mask", "masked"])
_PART_KEYS = frozenset(
    "type text content thinking thought summary id name input tool_use_id "
    "functionCall function_call functionResponse function_response".split()
)
_OWN_KEYS = (GIVEN, TRANSCRIPT)
_MAX_TURNS = 2000  # finding the responses renders the conversation once for each


def as_turns(value: Any) -> list[dict[str, Any]] | None:
    """The turns that a cell holds, however a table has stored them; None if it holds something else."""
    value = decoded(value)
    if isinstance(value, dict):
        lists = list(value.values())
        if lists and all(isinstance(items, list) and len(items) == len(lists[0]) for items in lists):
            value = [
                dict(zip(value, cells, strict=True)) for cells in zip(*lists, strict=True)
            ]  # as datasets stores it
        else:
            value = [value]
    if not isinstance(value, list):
        return None
    turns = list(map(decoded, value))
    is_turn = (
        isinstance(turn, dict) and any(str(k).lower() in (*_SPEAKER_KEYS, "parts") for k in turn) for turn in turns
    )
    return turns if all(is_turn) else None


def has_known_roles(turns: list[dict[str, Any]]) -> bool:
    """And something to say, since other JSON has a "role" or "from" too."""
    said = {*_CONTENT_KEYS, "tool_calls", "function_call"}
    return all(role_of(turn) and said & turn.keys() for turn in turns)


def role_of(turn: dict[str, Any]) -> str:
    """Empty if it is unknown."""
    return _ROLES.get(str(next(filter(None, map(turn.get, _SPEAKER_KEYS)), "")).lower(), "")


def messages_of(turns: list[dict[str, Any]], report: Report) -> list[Message]:
    if len(turns) > _MAX_TURNS:
        raise BadRow(f"the conversation has over {_MAX_TURNS:,} turns")
    messages = [message for turn in turns for message in _turn_messages(turn, report)]
    # Only Arrow gives a user's turn a null for its calls, and then it has filled the arguments too.
    if any(turn.get("role") in ("user", "tool") and turn.get("tool_calls", []) is None for turn in turns):
        return without_nulls(messages)
    return messages


def _turn_messages(turn: dict[str, Any], report: Report) -> list[Message]:
    """One message, after one for each tool's result among its parts."""
    turn = {str(key).lower(): value for key, value in turn.items() if value is not None and key not in _OWN_KEYS}
    unnamed = "user" if "parts" in turn else None  # Gemini's default
    speaker = str(turn.pop("role", None) or turn.pop("from", None) or turn.pop("sender", unnamed)).strip().lower()
    if speaker not in _ROLES:
        raise BadRow(f"the role {speaker[:40]!r} is unknown")
    role = _ROLES[speaker]
    key = next((key for key in _CONTENT_KEYS if key in turn), "")
    if role == "user" and not key:
        raise EmptyRow("a user's turn with no text")
    content = turn.pop(key, "")
    calls = decoded(turn.pop("tool_calls", None) or turn.pop("function_call", None)) or []
    if speaker in ("function_call", "tool_call"):
        calls = decoded(content)
        content = ""
    calls = calls if isinstance(calls, list) else [calls]
    results: list[Message] = []
    if role == "tool":
        content = _result_text(content, report)
    elif isinstance(content, list) or key == "parts":
        content, thought, more_calls, results = _sorted_parts(
            content if isinstance(content, list) else [content], report
        )
        calls = calls + more_calls
        turn = {THOUGHT: thought} | turn
    message: Message = {"role": role, "content": cell_text(content, "content")}
    if calls:
        message["tool_calls"] = list(map(_tool_call, calls))
    if turn:
        message |= _other_keys(turn, role, report)
    if THOUGHT in message and message["content"].lstrip().startswith("<think>"):  # some datasets have it in both places
        thought = str(message.pop(THOUGHT)).strip()
        if thought not in message["content"]:
            report.name("unread where the text has a thought of its own", [THOUGHT])
    return results if results and not message["content"] else [*results, message]


def _other_keys(turn: dict[str, Any], role: str, report: Report) -> Message:
    """Reads the thought and the weight. The rest is left for the template."""
    rest = {key: value for key, value in turn.items() if key not in _WEIGHT_KEYS and not is_blank(value)}
    weights = {key: value for key, value in turn.items() if key in _WEIGHT_KEYS and not is_blank(value)}
    wanted = [is_false(value) if key == "masked" else not is_false(value) for key, value in weights.items()]
    if role != "assistant":
        if any(wanted):
            report.name("unread outside the assistant's turns, which alone are targets", weights)
        return rest
    if not all(wanted):
        rest[NO_TARGET] = MARKED_BAD
    if odd := [k for k, v in weights.items() if not is_false(v) and str(v).lower() not in ("true", "1", "1.0")]:
        report.name("read as 1 wherever it is not 0 or false", odd)
    if key := next((key for key in THOUGHT_KEYS if isinstance(rest.get(key), str)), None):
        rest[THOUGHT] = cell_text(rest.pop(key), key)
    return rest


def _sorted_parts(parts: list[Any], report: Report) -> tuple[str, str, list[Any], list[Message]]:
    """The text, the thought, the calls and the tools' results."""
    text = ""
    thought = ""
    calls = []
    results = []
    for part in parts:
        part = part if isinstance(part, dict) else {"text": part}
        kind = part.get("type")
        if any(is_false(part[key]) for key in _WEIGHT_KEYS - {"masked"} if key in part):
            raise BadRow("a part of a turn is ruled out as a target, but only a whole turn can be")
        report.name(
            "unread keys of a turn's parts", (k for k, v in part.items() if k not in _PART_KEYS and not is_blank(v))
        )
        call = part.get("functionCall") or part.get("function_call") or (part if kind == "tool_use" else None)
        result = part.get("functionResponse") or part.get("function_response")
        if call:
            calls.append(call)
        elif isinstance(result, dict):
            content = _result_text(result.get("response", ""), report)
            results.append({"role": "tool", "name": str(result.get("name", "")), "content": content})
        elif kind == "tool_result":
            content = _result_text(part.get("content", ""), report)
            results.append({"role": "tool", "tool_call_id": str(part.get("tool_use_id", "")), "content": content})
        elif kind in ("thinking", "reasoning") or part.get("thought") is True:
            thought += cell_text(part.get("thinking") or part.get("text") or part.get("summary") or "", "thinking")
        elif (words := part.get("text", part.get("content") if kind == "text" else None)) is not None:
            text += cell_text(words, "content")
        else:
            raise BadRow(f"a turn has a part that is not text, but {str(kind or list(part))[:40]}")
    return text, thought, calls, results


def _result_text(result: Any, report: Report) -> str:
    is_text_parts = isinstance(result, list) and all(isinstance(part, dict) and "text" in part for part in result)
    if isinstance(result, dict | list) and not is_text_parts:
        result = dumps(with_meant_nulls(result, None, report), ensure_ascii=False, default=str)
    return cell_text(result, "content")


def _tool_call(call: Any) -> dict[str, Any]:
    """As templates expect it: under "function", and with the arguments as an object."""
    call = decoded(call)
    function = decoded(call.get("function", call)) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow("a tool call has no name")
    given = [function[key] for key in ("arguments", "args", "input", "parameters") if key in function]
    spelled: Any = next(filter(None, given), next((empty for empty in given if empty == {}), {}))
    arguments = decoded(spelled)
    if isinstance(spelled, str) and isinstance(arguments, dict):  # Each null in a text was meant.
        arguments = Settled(arguments)
    named = {"name": function["name"], "arguments": arguments}
    if call.get("id"):
        return {"id": call["id"], "type": "function", "function": named}
    return {"type": "function", "function": named}


def restore_nulls(messages: list[Message], tools: list[Any], report: Report) -> None:
    """Gives the calls' arguments back the nulls that their tools require."""
    for call in (call["function"] for message in messages for call in message.get("tool_calls", ())):
        functions = (tool.get("function", tool) for tool in tools if isinstance(tool, dict))
        called = next((f for f in functions if isinstance(f, dict) and f.get("name") == call["name"]), {})
        schema = decoded(called.get("parameters") or called.get("input_schema"))
        call["arguments"] = with_meant_nulls(call["arguments"], schema, report)


def unread_tool_keys(tools: list[Any]) -> set[str]:
    """Servers show a model only a function's name, description and parameters, and so does training."""
    functions = (tool.get("function") or tool for tool in tools if isinstance(tool, dict))
    keys = {key for f in functions if isinstance(f, dict) and "name" in f for key in f if not is_blank(f[key])}
    return keys - {"type", "name", "description", "parameters", "input_schema"}


def tools_of(cell: Any) -> list[Any]:
    """Gemini's come in groups."""
    listed = []
    for tool in _as_list(cell):
        is_object = isinstance(tool, dict)
        listed += functions_of(
            is_object and (tool.get("functionDeclarations") or tool.get("function_declarations"))
        ) or [tool]
    return listed


def functions_of(cell: Any) -> list[Any]:
    """OpenAI's older form of tools."""
    functions = _as_list(cell)
    if not all(isinstance(function, dict) and "name" in function for function in functions):
        return []
    return [{"type": "function", "function": function} for function in functions]


def _as_list(cell: Any) -> list[Any]:
    value = decoded(cell)
    if isinstance(value, list):
        return [_with_parsed_parameters(decoded(tool)) for tool in value]
    return [_with_parsed_parameters(value)] if value and isinstance(value, dict) else []


def _with_parsed_parameters(tool: Any) -> Any:
    """A table may hold them as JSON text."""
    if not isinstance(tool, dict):
        return tool
    if "function" in tool:
        return tool | {"function": _with_parsed_parameters(decoded(tool["function"]))}
    return tool | {key: decoded(tool[key]) for key in ("parameters", "input_schema") if key in tool}
