"""What `sample.py` does with many prompts: it reads them, formats them and prints their samples, all as a stream."""

import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import redirect_stdout
from itertools import tee
from json import dumps
from pathlib import Path

import core
from core import Settings, UserError
from inference.engine import Completion, Decoding, complete
from loaders.account import Account
from loaders.chat import ChatFormat
from loaders.examples import Reading
from loaders.prompts import Prompt, read_prompts
from loaders.readers import Record
from loaders.source import Source
from loaders.sources import held_out_part, listed_sources, with_flags


def open_prompts(settings: Settings) -> Iterator[Prompt]:
    """Local files are read through once at this call, so that a bad row is found before any work is done."""
    if Path(settings.prompts).exists() and not (Path(settings.prompts).is_file() or Path(settings.prompts).is_dir()):
        raise UserError(f"--prompts={settings.prompts} is a pipe, which cannot be read twice: save it to a file.")
    reading = Reading(prompt_field=settings.prompt_field, skip_bad_rows=settings.skip_bad_rows)

    def read(source: Source, warns: bool) -> Iterator[Prompt]:
        account = Account()
        with tempfile.TemporaryDirectory() as cache:
            yield from read_prompts(source, reading, Path(cache), account)
        if warns:
            account.warn(source.path)

    with redirect_stdout(sys.stderr):
        sources = list(map(held_out_part, with_flags(listed_sources(settings.prompts), settings)))
        for source in sources:
            source.say_files("prompts")
            if not source.is_on_hub and not sum(1 for _ in read(source, warns=True)):
                raise UserError(f"{source.path} holds no prompts: give one on each line, or in a column 'prompt'.")
    return (prompt for source in sources for prompt in read(source, warns=source.is_on_hub))


def text_prompt(text: str) -> Prompt:
    return Prompt([{"role": "user", "content": text}], None, True, "", Record("--prompt", "", {}))


def print_samples(
    prompts: Iterable[Prompt], model: core.LanguageModel, tokenizer: core.Tokenizer, settings: Settings,
    sampler: core.Sampler, show: Callable[[str], None],
) -> None:  # fmt: skip
    """`settings.stop` and `settings.tools` must be lists by now."""
    is_formatted = bool(tokenizer.chat_template or settings.system or settings.tools) and not settings.raw
    decoding = Decoding(
        sampler=sampler, max_new_tokens=settings.max_new_tokens, num_samples=settings.num_samples, stop=settings.stop,
        seed=settings.seed, batch_size=settings.batch_size, continues=not is_formatted, compiled=bool(settings.compile),
    )  # fmt: skip
    account, n_tokens, started = Account(), 0, time.monotonic()
    to_print, to_complete = tee(_encoded(prompts, model, tokenizer, settings, is_formatted, account))
    results = complete(model, tokenizer, (ids for _, ids in to_complete), decoding)
    for (prompt, prompt_ids), samples in zip(to_print, results, strict=True):
        for sample in samples:
            if settings.json:
                print(_as_json_line(prompt, prompt_ids, sample, settings.log_probs), flush=True)
            else:
                asked, is_continued = prompt.messages[-1]["content"], prompt.text is not None and not is_formatted
                separator = "---\n" if n_tokens else ""
                show(
                    separator + (asked + sample.text if is_continued else f"{asked}\n-> {sample.text.lstrip()}") + "\n"
                )
            n_tokens += len(sample.ids)
    account.warn("prompts")
    print(f"{n_tokens} tokens, {n_tokens / max(time.monotonic() - started, 1e-9):.0f} tok/s", file=sys.stderr)


def _encoded(
    prompts: Iterable[Prompt], model: core.LanguageModel, tokenizer: core.Tokenizer, settings: Settings,
    is_formatted: bool, account: Account,
) -> Iterator[tuple[Prompt, list[int]]]:  # fmt: skip
    chat = None if settings.raw else ChatFormat(tokenizer, settings.allow_special)
    room = model.context - min(settings.max_new_tokens, model.context // 2)
    for prompt in prompts:
        if prompt.text is not None and not is_formatted:
            ids = tokenizer.encode_prompt(prompt.text)
        elif chat is None:
            raise UserError(f"{prompt.record.origin}, {prompt.record.place} is more than a text: leave out --raw.")
        else:
            messages, tools = prompt.messages, prompt.tools or settings.tools
            if settings.system and messages[0]["role"] != "system":
                messages = [{"role": "system", "content": settings.system}, *messages]
            whole = ids = chat.prompt_ids(messages, tools=tools)
            if len(whole) > room and (ids := chat.prompt_ids(messages, room, tools)) != whole:
                account.count("lost their oldest turns, to leave room for the response")
        if len(ids) > model.context:
            account.count(f"have over {model.context} tokens, of which the model reads only the last so many")
        yield prompt, ids


def _as_json_line(prompt: Prompt, prompt_ids: list[int], sample: Completion, with_log_probs: bool) -> str:
    line = {"prompt": prompt.shown, "prompt_ids": prompt_ids, "ids": sample.ids, "text": sample.text}
    return dumps(
        line | {"stop": sample.stop} | ({"log_probs": sample.log_probs} if with_log_probs else {}), default=str
    )
