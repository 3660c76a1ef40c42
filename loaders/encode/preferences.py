"""Reads a preference pair as two conversations with one prompt, and encodes them so that they keep that prompt."""

from loaders.encode.chat import TOO_LONG, ChatFormat, Encoded
from loaders.read.schema import CHAT_COLUMNS, PREFERENCE_COLUMNS, PROMPT_COLUMNS, Cells, Conversation, read_exchange
from loaders.read.turns import GIVEN, NO_TARGET, Message, as_turns
from loaders.read.values import BadRow, EmptyRow

_EQUAL = "the two answers are equal"


def recognise_pair(cells: Cells, prompt_field: str = "") -> Conversation:
    """The chosen conversation, with the other as its `rejected`."""
    columns = cells.columns
    names = next((pair for pair in PREFERENCE_COLUMNS.items() if set(pair) <= columns.keys()), None)
    if names is None:
        remedy = "name the answers so, or tune on single answers with sft.py"
        raise BadRow(f"no columns 'chosen' and 'rejected', only {list(columns)}: {remedy}")
    better, worse = names
    if columns[better] == columns[worse]:
        raise EmptyRow(_EQUAL)
    histories = (name for name in CHAT_COLUMNS if columns.get(name) != columns[better])  # UltraFeedback has a copy
    prompt_name = prompt_field or cells.first_filled(*PROMPT_COLUMNS, *histories)
    has_own_prompt = as_turns(columns[better]) or "Human: " in str(columns[better])
    if not (prompt_name or has_own_prompt) and columns.keys() & {*PROMPT_COLUMNS, *CHAT_COLUMNS}:
        raise EmptyRow("empty prompt")  # or the words that both answers begin with would be taken for it
    rejected = read_exchange(Cells(columns), prompt_name, worse)  # with cells of its own, or all would count twice
    chosen = read_exchange(cells, prompt_name, better)
    cells.take(worse)
    if not (prompt_name or has_own_prompt):
        cells.report.count("have no prompt, so it is taken to be the words that both answers begin with")
    return chosen._replace(rejected=rejected.messages, is_pair=False)  # text and turns may share a file


def encode_pair(chat: ChatFormat, pair: Conversation, limit: int | None) -> list[Encoded]:
    """The chosen side, then the rejected. A pair is never cut: that could take away what tells the two apart."""
    sides = [pair, pair._replace(messages=pair.rejected or [])]
    chosen, rejected = wholes = [_as_one_row(chat, side) for side in sides]
    n_prompt = chosen.is_target.index(True)
    if rejected.is_target.index(True) != n_prompt or rejected.ids[:n_prompt] != chosen.ids[:n_prompt]:
        raise EmptyRow("the two answer different prompts")
    if chosen.ids == rejected.ids:
        raise EmptyRow(_EQUAL)
    if limit is not None and max(len(chosen.ids), len(rejected.ids)) > limit:
        raise EmptyRow(TOO_LONG)
    return wholes


def _as_one_row(chat: ChatFormat, side: Conversation) -> Encoded:
    """Without what follows its last target."""
    row, *others = chat.encode(side)
    if others:
        raise EmptyRow("an answer has several turns, and the chat template rewrites the earlier ones")
    if row.is_target[0]:
        raise EmptyRow("empty prompt")
    length = len(row.ids) - row.is_target[::-1].index(True)
    return Encoded(row.ids[:length], row.is_target[:length], row.cuts)


def _is_answer(message: Message) -> bool:
    return message["role"] == "assistant" and NO_TARGET not in message


def prompt_text(pair: Conversation) -> str:
    n_turns = next(number for number, message in enumerate(pair.messages) if _is_answer(message))
    texts = [message["content"] for message in pair.messages[:n_turns]]
    begun = pair.messages[n_turns].get(GIVEN)
    return "\n".join([*texts, begun] if begun else texts)
