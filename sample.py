"""Generates text from a checkpoint. The text goes to stdout, and everything else to stderr.

python sample.py --ckpt out/best.pt --prompt "It is a truth"
python sample.py --ckpt out/sft/best.pt --chat
python sample.py --ckpt out/sft/best.pt --prompts questions.txt --json > answers.jsonl
python sample.py --ckpt out/best.pt    # asks for prompts, or reads one from a pipe
"""

import sys
import time
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from json import dumps
from pathlib import Path
from typing import Any

import torch

try:
    import core
    from core import Count, Positive, Settings, Share, UpToOne, UserError
except ModuleNotFoundError as error:
    raise SystemExit(
        f"error: {error}. This recipe needs core.py beside it.\n"
        "To copy just one file, make it in the repository: python -m tools.bundle sample.py --out=generate.py"
    ) from None

# These are the defaults. The code reads `settings.NAME`, which has the flags applied.
ckpt: str = "out/best.pt"  # a checkpoint, a run's folder, a Hugging Face folder or a Hub id
tokenizer: str = ""  # needed only if the checkpoint carries none
model: str = ""  # the Python file that defines the model, if it is one of your own
import_module: str = ""  # a package to import first, which registers the model's architecture with transformers
trust_remote_code: bool = False  # allow the Python files that come with the model to run
prompt: str = ""  # the text to continue
prompt_file: str = ""  # a file whose whole text is the prompt
prompts: str = ""  # many prompts: a text file with one on each line, or any source of prompts or conversations
prompt_field: str = ""  # the column of those prompts, if it has an unusual name
skip_bad_rows: bool = False  # skip and count broken rows of prompts instead of stopping at the first
encoding: str = ""  # of prompt_file or prompts; by default guessed
allow_special: bool = False  # text that spells a special token becomes that token
chat: bool = False  # hold a conversation: one turn a line, from the terminal or a pipe; /reset forgets it
system: str = ""  # the system prompt, for a model that was tuned on chats
tools: str = ""  # the functions that the model may call: JSON, or a file of it. In a chat, /tool TEXT gives a result
raw: bool = False  # give the prompt as it is, without the model's chat template
max_new_tokens: int = 200  # the most tokens to generate
stop: str = ""  # end the text before any of these, separated by |; \n is a line break
temperature: float = 0.8  # lower is more predictable; 0 is greedy
top_k: int = 50  # sample from this many of the likeliest tokens; 0 for all
top_p: UpToOne = 1.0  # sample from the likeliest tokens that add up to this probability
min_p: Share = 0.0  # sample from the tokens that are at least this share as likely as the likeliest
repetition_penalty: Positive = 1.0  # above 1, discourages tokens that are already in the text
num_samples: Count = 1  # continuations of each prompt
batch_size: Count | None = None  # the most samples that are generated at once; for prompts, by default what fits
json: bool = False  # print one object a line: prompt, prompt_ids, ids, text and stop
log_probs: bool = False  # add each token's log-probability to that object

_IN_THE_REPOSITORY = "run this in the repository, or bundle it"


def main(**overrides: Any) -> None:
    """Samples with the settings above. Keyword arguments override them for this call."""
    settings = core.read_settings(__name__, overrides, machine=("device", "dtype", "compile", "seed"))
    _refuse_conflicts(settings)
    _read_stops_and_tools(settings, overrides)
    prompt = _given_prompt(settings, "prompt" in overrides)
    if settings.prompts or settings.batch_size or settings.log_probs:
        _generate_many(prompt, settings)
        return
    model, tokenizer = _load(settings)
    if settings.chat:
        lines = _lines("/reset starts over, and Ctrl-D ends.")
        if prompt:
            lines = chain([prompt], lines)
        _chat(lines, model, tokenizer, settings)
        return
    if prompt is None and not sys.stdin.isatty():
        prompt = sys.stdin.read().removesuffix("\n")
    formatted = (tokenizer.chat_template or settings.system or settings.tools) and not settings.raw
    prompts = _lines("Type a prompt. Ctrl-D ends.") if prompt is None else [prompt]
    for text in prompts:
        if formatted:
            _generate(text, _formatter(model, tokenizer, settings)([_turn("user", text)]), model, tokenizer, settings)
        else:
            _generate(text, tokenizer.encode_prompt(text), model, tokenizer, settings, echo=True)


def _refuse_conflicts(settings: Settings) -> None:
    if len(given := [f"--{name}" for name in ("prompt", "prompt_file", "prompts") if getattr(settings, name)]) > 1:
        raise UserError(f"{given[0]} and {given[1]} are both given: leave out one.")
    if settings.chat and (settings.raw or settings.num_samples > 1):
        raise UserError("--chat gives one formatted response to each turn: leave out --raw and --num_samples.")
    if settings.chat and (settings.prompts or settings.batch_size or settings.log_probs):
        raise UserError("--chat holds one conversation: leave out --prompts, --batch_size and --log_probs.")
    if settings.raw and settings.tools:
        raise UserError("--tools are written into the chat format: leave out --raw.")
    if settings.log_probs and not settings.json:
        raise UserError("--log_probs are printed only as JSON: add --json.")


def _read_stops_and_tools(settings: Settings, overrides: Mapping[str, Any]) -> None:
    """Makes lists of both."""
    if not (settings.stop or settings.tools):
        settings.stop, settings.tools = [], []
        return
    with core.needs("--stop or --tools", _IN_THE_REPOSITORY):
        from inference.stops import stop_strings
        from loaders.prompts import read_tools
    settings.stop, settings.tools = stop_strings(overrides.get("stop", settings.stop)), read_tools(settings.tools)


def _sampler(settings: Settings) -> core.Sampler:
    filters = {name: getattr(settings, name) for name in ("top_k", "top_p", "min_p", "repetition_penalty")}
    return core.Sampler(settings.temperature, **filters)


def _generate_many(prompt: str | None, settings: Settings) -> None:
    with core.needs("--prompts, --batch_size or --log_probs", _IN_THE_REPOSITORY):
        from inference.many_prompts import open_prompts, print_samples, text_prompt
    if prompt is None and not settings.prompts and sys.stdin.isatty():
        raise UserError("--batch_size and --log_probs need --prompt or --prompts: give one.")
    if settings.prompts:
        given = open_prompts(settings)
    else:
        given = iter([text_prompt(sys.stdin.read().removesuffix("\n") if prompt is None else prompt)])
    print_samples(given, *_load(settings), settings, _sampler(settings), _show)


def _chat(lines: Iterator[str], model: core.LanguageModel, tokenizer: core.Tokenizer, settings: Settings) -> None:
    if not tokenizer.chat_template:
        core.warn("this model has no chat template, so turns are joined as plain prompts and responses.")
    ids_of = _formatter(model, tokenizer, settings)
    cache = core.KVCache(compiled=bool(settings.compile))  # kept between turns, so that only new tokens are prefilled
    turns: list[dict[str, str]] = []
    for line in filter(str.strip, lines):
        if line.strip() == "/reset":
            turns.clear()
            continue
        is_result = settings.tools and line.startswith("/tool ")
        turns.append(_turn("tool", line.removeprefix("/tool ")) if is_result else _turn("user", line))
        turns.append(_turn("assistant", _generate(line, ids_of(turns), model, tokenizer, settings, cache=cache)))


def _turn(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


def _formatter(
    model: core.LanguageModel, tokenizer: core.Tokenizer, settings: Settings
) -> Callable[[list[dict[str, str]]], list[int]]:
    """Returns a function that encodes turns as in training, and drops the oldest to leave room for the response."""
    with core.needs("a chat format", "run this in the repository, or give --raw"):
        from loaders.chat import ChatFormat
    chat = ChatFormat(tokenizer, settings.allow_special)
    system = [_turn("system", settings.system)] if settings.system else []
    room = model.context - min(settings.max_new_tokens, model.context // 2)
    return lambda turns: chat.prompt_ids(system + turns, room, settings.tools)


def _lines(greeting: str) -> Iterator[str]:
    interactive = sys.stdin.isatty()
    if interactive:
        print(f"{greeting}\n> ", end="", file=sys.stderr, flush=True)
    for line in sys.stdin:
        yield line.rstrip("\r\n")
        if interactive:
            print("> ", end="", file=sys.stderr, flush=True)


def _given_prompt(settings: Settings, flagged: bool) -> str | None:
    if not settings.prompt_file:
        return settings.prompt if settings.prompt or flagged else None
    content = Path(settings.prompt_file).read_bytes()
    encoding = settings.encoding or core.guess_encoding(content)
    try:
        text = content.decode(encoding).removeprefix("\ufeff")
    except (UnicodeError, LookupError):
        raise UserError(f"cannot read {settings.prompt_file} as {encoding}: give its --encoding.") from None
    if not settings.encoding and encoding != "utf-8-sig":
        core.warn(f"{settings.prompt_file} is read as {encoding}, a guess: if it is wrong, give --encoding.")
    return text.replace("\r\n", "\n").removesuffix("\n")  # the newline that an editor adds


def _load(settings: Settings) -> tuple[core.LanguageModel, core.Tokenizer]:
    device = core.pick_device(settings.device)
    dtype = core.pick_dtype(settings.dtype, device)
    if settings.dtype == "auto" and (device.type == "cpu" or dtype == torch.float16):
        dtype = torch.float32  # exact on a CPU; float16 can overflow on weights trained in another dtype
    try:
        from interop.load import load_model
    except ModuleNotFoundError:  # with only core.py beside this file, our own checkpoints still load
        given = core.Tokenizer.from_file(Path(settings.tokenizer)) if settings.tokenizer else None
        loaded = core.load_checkpoint(settings.ckpt, settings.model).with_tokenizer(given)
    else:
        loaded = load_model(settings.ckpt, settings, dtype=dtype)
    tokenizer = loaded.required_tokenizer(settings.ckpt)
    tokenizer.backend.encode_special_tokens = not settings.allow_special
    return loaded.model.cast(dtype).to(device), tokenizer


def _generate(
    prompt: str,
    prompt_ids: list[int],
    model: core.LanguageModel,
    tokenizer: core.Tokenizer,
    settings: Settings,
    *,
    echo: bool = False,
    cache: core.KVCache | None = None,
) -> str:
    """Prints each sample, after the prompt if `echo`, and returns the first."""
    if len(prompt_ids) > model.context:
        core.warn(f"the prompt has {len(prompt_ids)} tokens, and the model reads only the last {model.context}.")
    samples: list[list[int]] = [[] for _ in range(settings.num_samples)]
    endings, rows = ["length"] * len(samples), [prompt_ids] * len(samples)
    lead = prompt if echo else ""
    shown, started, stops = "", time.monotonic(), None
    if settings.stop:
        from inference.stops import Stops

        stops = Stops(tokenizer, settings.stop, continues=bool(lead))
        tokenizer = stops.tokenizer

    def text_of(ids: list[int]) -> str:
        if stops and (cut := stops.cut(ids)):
            return cut[1]
        return tokenizer.decode([i for i in ids if i not in tokenizer.stop_ids], continues=bool(lead))

    if not settings.json:
        _show(lead)
    cache, sampler = cache or core.KVCache(compiled=bool(settings.compile)), _sampler(settings)
    for chosen in core.generate(model, tokenizer, rows, settings.max_new_tokens, sampler, settings.seed, cache):
        for number, (ids, token) in enumerate(zip(samples, chosen, strict=True)):
            if token is not None and endings[number] == "length":  # None after a stop token
                ids.append(token)
                if token in tokenizer.stop_ids:
                    endings[number] = "eos"
                elif stops and stops.cut(ids):
                    endings[number] = "string"
        # The first sample streams. A character split across tokens decodes as U+FFFD until its last byte comes.
        if not settings.json:
            text = text_of(samples[0]).rstrip("\ufffd")
            text = stops.settled(text) if stops else text
            if len(text) > len(shown):
                _show(text[len(shown) :])
                shown = text
        if "length" not in endings:
            break
    seconds = time.monotonic() - started
    settings.seed += 1  # the same prompt, asked again, gives another text

    for number, (ids, ending) in enumerate(zip(samples, endings, strict=True)):
        if settings.json:
            result = {"prompt": prompt, "prompt_ids": prompt_ids, "ids": ids, "text": text_of(ids), "stop": ending}
            print(dumps(result), flush=True)
        elif number == 0:
            _show(f"{text_of(ids)[len(shown) :]}\n")
        else:
            _show(f"---\n{lead}{text_of(ids)}\n")
    n_tokens = sum(map(len, samples))
    print(f"{n_tokens} tokens, {n_tokens / max(seconds, 1e-9):.0f} tok/s", file=sys.stderr)
    return text_of(samples[0])


def _show(text: str) -> None:
    print(core.printable(text) if sys.stdout.isatty() else text, end="", flush=True)


if __name__ == "__main__":
    core.run_script(main)
