"""Recognises what a record holds, a document, a conversation or token ids, and which of it are targets."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from loaders.read.answers import VERL_ANSWER, accepted_answers, label_column
from loaders.read.cells import Cells
from loaders.read.dialogues import best_thread, chatgpt_turns, joined
from loaders.read.exchanges import count_repeated, count_shared, implied_prompt, is_answer_to
from loaders.read.nulls import has_filler_nulls, without_nulls
from loaders.read.questions import name_left_out, own_options, user_turns
from loaders.read.token_ids import TokenIds, read_token_ids
from loaders.read.turns import (
    GIVEN,
    IN_PROMPT,
    NO_TARGET,
    THOUGHT,
    Message,
    as_turns,
    functions_of,
    has_known_roles,
    messages_of,
    restore_nulls,
    tools_of,
    unread_tool_keys,
)
from loaders.read.values import BadRow, EmptyRow, cell_text, column, decoded, is_blank, is_false, nested_names
from runtime.console import UserError

_TEXT_COLUMNS = ("text", "content", "body", "document")
CHAT_COLUMNS = ("messages", "conversations", "conversation", "contents")
_PAIR_COLUMNS = (
    ("instruction", "output"), ("instruction", "response"), ("prompt", "response"), ("prompt", "completion"),
    ("question", "answer"), ("question", "response"), ("input", "output"), ("question", "answers"),
    ("question", "golden_answers"), ("prompt", "answer"), ("problem", "solution"),
)  # fmt: skip
PROMPT_COLUMNS = ("instruction", "prompt", "question", "problem", "query", "input", "question_stem")
_WRITTEN_COLUMNS = ("response", "completion", "output")  # A list in these is no choice of answers.
PREFERENCE_COLUMNS = {
    "chosen": "rejected", "chosen_response": "rejected_response", "response_chosen": "response_rejected",
    "preferred_output": "non_preferred_output",
}  # fmt: skip
_SYSTEM_COLUMNS = ("system", "system_prompt", "systeminstruction", "system_instruction")
KNOWN_COLUMNS = frozenset(
    [*_TEXT_COLUMNS, *CHAT_COLUMNS, *(name for pair in _PAIR_COLUMNS for name in pair), "chosen", "input_ids"]
)
_MAX_CONVERSATION_CHARS = 2**21


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[Any] | None = None
    is_pair: bool = False  # from a prompt and a response that are both text
    rejected: list[Message] | None = None  # in preference data, the worse conversation
    template_kwargs: dict[str, Any] | None = None  # the row's own variables for the chat template


Example = str | Conversation | TokenIds


def text_of(example: Example) -> str:
    """Equal for copies. Its hash orders documents, so stored runs depend on it."""
    if isinstance(example, str):
        return example
    if isinstance(example, TokenIds):
        return str(example.ids)
    texts = []
    for message in example.messages + (example.rejected or []):
        if given := message.get(GIVEN, ""):
            texts.append(given)
        texts.append(message["content"][len(given) :] + str(message.get("tool_calls", "")))
    return "\n".join(texts)


def recognise(cells: Cells, prompt_field: str = "", response_field: str = "", *, prefer_text: bool) -> Example:
    columns = cells.columns
    text = next((name for name in _TEXT_COLUMNS if name in columns), None)
    is_passage = text == "body" and {"question", "answer"} <= columns.keys()  # as in SVAMP
    if text and prefer_text and not (prompt_field or response_field or is_passage):
        if columns[text] is None:
            raise BadRow(f"{text!r} holds null and not text; the columns are {list(columns)}")
        return cell_text(cells.take(text), text)
    better = next((name for name, worse in PREFERENCE_COLUMNS.items() if {name, worse} <= columns.keys()), "")
    chat = next((name for name in CHAT_COLUMNS if columns.get(name) is not None), None)
    pair = next((pair for pair in _PAIR_COLUMNS if all(name in columns for name in pair)), None)
    if not pair and (label := label_column(cells)) and (asked := cells.first_filled(*PROMPT_COLUMNS)):
        pair = (asked, label)
    if better and not response_field and (cells.first_filled(better) or not (chat or pair)):
        remedy = f"run dpo.py on it, or to tune on its better answers, give sft.py --response_field={better}"
        raise UserError(f"this is a preference dataset: {remedy}.")
    if chat and (chat == "contents" or response_field) and not as_turns(columns[chat]):
        chat = None
    if prompt_field or response_field:
        prompt, response = pair or [next((p[i] for p in _PAIR_COLUMNS if p[i] in columns), "") for i in (0, 1)]
        response = response or label_column(cells)
        if not (response_field or response):
            names = [*columns, *nested_names(columns)]
            raise BadRow(f"no known column for the response, only {names}: give --response_field")
        return read_exchange(cells, prompt_field or prompt or chat or "", response_field or response)
    if chat:
        return _conversation(turns_in(cells, chat), cells)
    if pair:
        return read_exchange(cells, *pair)
    if "input_ids" in columns:
        return read_token_ids(cells)
    if (messages := turns_of_tree(cells)) is not None:
        return _conversation(messages, cells)
    if cells.first_filled(VERL_ANSWER):
        raise UserError(f"these rows have no responses: run grpo.py on them, or give --response_field={VERL_ANSWER}.")
    lists = [name for name, value in columns.items() if (turns := as_turns(value)) and has_known_roles(turns)]
    if len(lists) == 1:
        cells.report.name("read as the conversation", lists)
        return _conversation(turns_in(cells, lists[0]), cells)
    raise BadRow(f"no known columns, only {[*columns, *nested_names(columns)]}: {_remedy(columns, text, prefer_text)}")


def _remedy(columns: Mapping[str, Any], text: str | None, prefer_text: bool) -> str:
    n_usable = sum(isinstance(value, str | int | float) or bool(as_turns(value)) for value in columns.values())
    if prefer_text:
        return "name the text column 'text'" if n_usable else "give each row a 'text' at its top level"
    n_usable += len(nested_names(columns))
    if text and "role" in columns:
        return "each row is one turn, so gather each conversation's into a list 'messages'"
    if n_usable < 2:
        return "train on documents with cpt.py" if text else "give each row 'messages', or 'prompt' and 'response'"
    return "give --prompt_field and --response_field" + (", or train on documents with cpt.py" if text else "")


def turns_in(cells: Cells, name: str) -> list[Message]:
    if (turns := as_turns(cells.take(name))) is None:
        raise BadRow("the conversation is not a list of turns, each with a 'role' or 'from'")
    return messages_of(turns, cells.report)


def turns_of_tree(cells: Cells) -> list[Message] | None:
    """If the record is one of ChatGPT's or OpenAssistant's trees."""
    columns = cells.columns
    if "current_node" in columns and isinstance(nodes := decoded(columns.get("mapping")), dict):
        cells.take("mapping")
        return chatgpt_turns(nodes, cells.take("current_node"), cells.report)
    if isinstance(columns.get("prompt"), dict) and "replies" in columns["prompt"]:
        return best_thread(cells.take("prompt"), cells.report)
    return None


def messages_or_text(cells: Cells, name: str, is_surely_chat: bool = False) -> list[Message] | str:
    """A text is taken for turns only if all its roles are known: a response may well be JSON."""
    value = cells.take(name)
    if isinstance(value, dict) and "messages" in value:  # OpenAI's preference files
        cells.columns = {key: item for key, item in value.items() if key != "messages"} | dict(cells.columns)
        value = value["messages"]
    turns = as_turns(value)
    if turns and (not isinstance(value, str) or (is_surely_chat and has_known_roles(turns))):
        return messages_of(turns, cells.report)
    return "" if is_blank(value) else cell_text(value, name)


def read_exchange(cells: Cells, prompt_name: str, response_name: str) -> Conversation:
    prompt_name = prompt_name.strip().lower()
    response_name = response_name.strip().lower()
    others = PREFERENCE_COLUMNS | {worse: better for better, worse in PREFERENCE_COLUMNS.items()}
    other_name = cells.first_filled(others.get(response_name, ""))
    last_asked = (as_turns(cells.peek(prompt_name)) or [{}])[-1]
    awaits_answer = not is_answer_to([last_asked], "") or bool(as_turns(cells.peek(response_name)))
    prompt = messages_or_text(cells, prompt_name, awaits_answer) if prompt_name else ""
    spelled = as_turns(column(cells.columns, response_name)) or []
    is_chat = bool(other_name) or not (prompt and isinstance(prompt, str)) or is_answer_to(spelled, prompt)
    asked = None
    response: list[Message] | str
    if other_name or not _is_answer(cells, prompt_name, response_name):
        response = messages_or_text(cells, response_name, is_chat)
    else:
        asked = _asked(cells, prompt, prompt_name, response_name)
        options = own_options(cells, prompt_name, response_name)
        answers = accepted_answers(cells, response_name, asked_text(asked), options)
        response = answers[0] if answers else ""
    other = messages_or_text(Cells(cells.columns), other_name, is_chat) if other_name else ""
    if not prompt_name and isinstance(response, str):
        texts = [name for name, value in cells.columns.items() if isinstance(value, str) and " " in value.strip()]
        if not (other and isinstance(other, str)) or set(texts) - {response_name, other_name}:
            raise BadRow(f"no known column for the prompt, only {list(cells.columns)}: give --prompt_field")
        prompt, response = implied_prompt(response, other)

    answered = response if isinstance(response, list) else [{"role": "assistant", "content": response}]
    name = cells.first_filled(THOUGHT, "thinking")
    if isinstance(response, str) and isinstance(thought := cells.columns.get(name), str) and " " in thought:  # no flag
        answered[0][THOUGHT] = cell_text(cells.take(name), name)
    is_whole = len(answered) > 1 and answered[0]["role"] != "assistant"  # it repeats the prompt
    if isinstance(prompt, list) and is_whole and count_shared(prompt, answered):
        return _conversation(answered, cells, count_shared(prompt, answered))
    if isinstance(prompt, list):
        n_repeated = count_repeated(prompt, answered)
        rest = answered[n_repeated:]
        messages = prompt + rest if n_repeated else joined(prompt, rest)
        return _conversation(messages, cells, len(messages) - len(rest))
    if is_whole:
        return _conversation(answered, cells, count_shared(answered, other) if isinstance(other, list) else 0)
    if not prompt.strip():
        raise EmptyRow("empty prompt")
    asked = asked or _asked(cells, prompt, prompt_name, response_name)
    return _conversation(asked + answered, cells, len(asked) if other_name else 0)._replace(is_pair=True)


def _asked(cells: Cells, prompt: list[Message] | str, prompt_name: str, response_name: str) -> list[Message]:
    if isinstance(prompt, list):
        name_left_out(cells, asked_text(prompt), response_name)
        return prompt
    return user_turns(cells, prompt, prompt_name, response_name) if prompt.strip() else []


def asked_text(messages: list[Message]) -> str:
    return "\n".join(message["content"] for message in messages)


def _is_answer(cells: Cells, prompt_name: str, name: str) -> bool:
    """Whether the response may be a label or a list of accepted answers, and is no turn or list of a text's parts."""
    value = cells.peek(name)
    if not prompt_name or as_turns(value) or (isinstance(value, dict) and "messages" in value):
        return False
    if isinstance(value, list):
        return name not in _WRITTEN_COLUMNS and not any(isinstance(part, dict) and "type" in part for part in value)
    return True


def _conversation(messages: list[Message], cells: Cells, n_prompt_turns: int = 0) -> Conversation:
    _heed_label(cells, messages[-1]["content"] if messages else "")
    for message in messages[:n_prompt_turns]:
        if message["role"] == "assistant":
            message.setdefault(NO_TARGET, IN_PROMPT)
    responses = [n for n, message in enumerate(messages) if message["role"] == "assistant"]
    targets = [n for n in responses if NO_TARGET not in messages[n]]
    if not targets:
        raise EmptyRow("no turn that is a target" if responses else "no assistant turn")
    if any(not messages[n]["content"].strip() and "tool_calls" not in messages[n] for n in targets):
        raise EmptyRow("empty response")
    if sum(len(m["content"]) + len(str(m.get(THOUGHT, ""))) for m in messages) > _MAX_CONVERSATION_CHARS:
        raise BadRow(f"the conversation has over {_MAX_CONVERSATION_CHARS:,} characters")
    if len(targets) < len(responses):
        cells.report.count("have assistant's turns that are only context, as the data says")
    if targets[-1] + 1 < len(messages):
        cells.report.count("lost the turns after their last target")
    return with_system_and_tools(messages[: targets[-1] + 1], cells)


def with_system_and_tools(messages: list[Message], cells: Cells) -> Conversation:
    if messages[0]["role"] != "system" and (system := cells.take_any(*_SYSTEM_COLUMNS)):
        if isinstance(gemini := decoded(system), dict) and "parts" in gemini:
            system = messages_of([gemini | {"role": "system"}], cells.report)[0]["content"]
        messages.insert(0, {"role": "system", "content": cell_text(system, "system")})
    tools = []
    for name, read in (("tools", tools_of), ("functions", functions_of)):  # else such a column is left unread
        if found := read(cells.columns.get(name)):
            tools += found
            cells.take(name)
    if has_filler_nulls(tools):  # JSON that was exported from Arrow
        tools = without_nulls(tools)
        messages = without_nulls(messages)
    restore_nulls(messages, tools, cells.report)
    cells.report.name("unread keys of a tool", sorted(unread_tool_keys(tools)))
    template_kwargs = decoded(cells.take_any("chat_template_kwargs"))
    if not isinstance(template_kwargs, dict | None):
        raise BadRow("""'chat_template_kwargs' is not an object, such as {"enable_thinking": false}""")
    return Conversation(messages, tools or None, template_kwargs=without_nulls(template_kwargs) or None)


def _heed_label(cells: Cells, response: str) -> None:
    """KTO's rows. Elsewhere than beside a `completion`, a label of 0 or 1 is more likely a class, and so is any
    label beside a bare yes or no."""
    for name in sorted({"label", "kto_tag"} & cells.columns.keys() - cells.taken):
        text = str(cells.columns[name]).strip().lower()
        is_kto = name == "kto_tag" or "completion" in cells.columns
        is_verdict = text in ("true", "false") and response.strip(" .").lower() not in ("yes", "no", "true", "false")
        is_verdict |= is_kto and text in ("true", "false", "0", "1", "0.0", "1.0")
        if is_verdict and is_false(cells.take(name)):
            raise EmptyRow(f"`{name}` is false")
