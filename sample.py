"""Generates text from a checkpoint. The text goes to stdout, and everything else to stderr.

python sample.py --ckpt out/best.pt --prompt "It is a truth"
python sample.py --ckpt out/sft/best.pt --chat
python sample.py --ckpt out/best.pt    # asks for prompts, or reads one from a pipe
"""

import sys
import time
from collections.abc import Callable, Iterator
from itertools import chain
from json import dumps
from pathlib import Path
from typing import Any

import torch

try:
    import core
    from core import Count, Positive, Settings, UpToOne, UserError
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
encoding: str = ""  # of prompt_file; by default guessed
allow_special: bool = False  # text that spells a special token becomes that token
chat: bool = False  # hold a conversation: one turn a line, from the terminal or a pipe; /reset forgets it
system: str = ""  # the system prompt, for a model that was tuned on chats
raw: bool = False  # give the prompt as it is, without the model's chat template
max_new_tokens: int = 200  # the most tokens to generate
temperature: float = 0.8  # lower is more predictable; 0 is greedy
top_k: int = 50  # sample from this many of the likeliest tokens; 0 for all
top_p: UpToOne = 1.0  # sample from the likeliest tokens that add up to this probability
repetition_penalty: Positive = 1.0  # above 1, discourages tokens that are already in the text
num_samples: Count = 1  # continuations of the prompt, generated in one batch
json: bool = False  # print one object a line: prompt, prompt_ids, ids, text and stop


def main(**overrides: Any) -> None:
    """Samples with the settings above. Keyword arguments override them for this call."""
    settings = core.read_settings(__name__, overrides, machine=("device", "dtype", "compile", "seed"))
    if settings.chat and (settings.raw or settings.num_samples > 1):
        raise UserError("--chat gives one formatted response to each turn: leave out --raw and --num_samples.")
    prompt = _given_prompt(settings, "prompt" in overrides)
    model, tokenizer = _load(settings)
    if settings.chat:
        lines = _lines("/reset starts over, and Ctrl-D ends.")
        if prompt:
            lines = chain([prompt], lines)
        _chat(lines, model, tokenizer, settings)
        return
    if prompt is None and not sys.stdin.isatty():
        prompt = sys.stdin.read().removesuffix("\n")
    formatted = (tokenizer.chat_template or settings.system) and not settings.raw
    prompts = _lines("Type a prompt. Ctrl-D ends.") if prompt is None else [prompt]
    for text in prompts:
        if formatted:
            _generate(text, _formatter(model, tokenizer, settings)([_turn("user", text)]), model, tokenizer, settings)
        else:
            _generate(text, tokenizer.encode_prompt(text), model, tokenizer, settings, echo=True)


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
        turns.append(_turn("user", line))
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
    return lambda turns: chat.prompt_ids(system + turns, room)


def _lines(greeting: str) -> Iterator[str]:
    interactive = sys.stdin.isatty()
    if interactive:
        print(f"{greeting}\n> ", end="", file=sys.stderr, flush=True)
    for line in sys.stdin:
        yield line.rstrip("\r\n")
        if interactive:
            print("> ", end="", file=sys.stderr, flush=True)


def _given_prompt(settings: Settings, flagged: bool) -> str | None:
    if settings.prompt and settings.prompt_file:
        raise UserError("--prompt and --prompt_file are both given: leave out one.")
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
    sampler = core.Sampler(settings.temperature, settings.top_k, settings.top_p, settings.repetition_penalty)
    samples: list[list[int]] = [[] for _ in range(settings.num_samples)]
    prompts = [prompt_ids] * len(samples)
    lead = prompt if echo else ""
    shown, started = "", time.monotonic()

    def text_of(ids: list[int]) -> str:
        return tokenizer.decode([i for i in ids if i not in tokenizer.stop_ids], continues=bool(lead))

    if not settings.json:
        _show(lead)
    cache = cache or core.KVCache(compiled=bool(settings.compile))
    for chosen in core.generate(model, tokenizer, prompts, settings.max_new_tokens, sampler, settings.seed, cache):
        for ids, token in zip(samples, chosen, strict=True):
            if token is not None:  # None once this sample has stopped
                ids.append(token)
        # The first sample streams. A character split across tokens decodes as U+FFFD until its last byte comes.
        if not settings.json:
            text = text_of(samples[0]).rstrip("\ufffd")
            if len(text) > len(shown):
                _show(text[len(shown) :])
                shown = text
    seconds = time.monotonic() - started
    settings.seed += 1  # the same prompt, asked again, gives another text

    for number, ids in enumerate(samples):
        if settings.json:
            stop = "eos" if ids and ids[-1] in tokenizer.stop_ids else "length"
            result = {"prompt": prompt, "prompt_ids": prompt_ids, "ids": ids, "text": text_of(ids), "stop": stop}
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
