"""Tokenizes raw text into tokenizer.json, train.bin and val.bin, which pretrain.py reads.

python -m tools.prepare --data=books/ --out=data/books
"""

import shutil
from pathlib import Path
from typing import Any

import core
from core import Count, UserError
from interop.tokenizer_files import load_tokenizer, standalone_definition
from loaders.read.spans import Span, read_pieces
from runtime.files import write_atomically
from training.pretrain_data import text_corpus

data: str = ""  # text: a file, folder, glob or Hub dataset
val_data: str = ""  # validation text; by default files named so beside the data, or else a part held out of it
out: str = "data"  # the folder to write into
tokenizer: str = ""  # use this tokenizer (a file, folder, Hub id or checkpoint) instead of training one
vocab_size: Count = 32000  # of the tokenizer to train; 4096 suits the 5m model
subset: str = ""  # of a Hub dataset, as in sample-10BT
split: str = ""  # the split to train on; by default train. Of files: a part of their paths, or all
val_split: str = ""  # the split to validate on
allow_overlap: bool = False  # put the validation text into train.bin too
encoding: str = ""  # of text files; by default guessed for each file
markup: bool = False  # take HTML and .txt files as they are, with their tags and separators, as for a model of code
allow_special: bool = False  # text that spells a special token becomes that token
dedup: bool = True  # keep one of the copies of a document, exact or near, in local sources
skip_bad_rows: bool = False  # skip and count broken rows instead of stopping at the first
overwrite: bool = False  # replace token files that are already in `out`


def main(**overrides: Any) -> None:
    """Prepares with the settings above. Keyword arguments override them for this call."""
    settings = core.read_settings(__name__, overrides, machine=())
    if not settings.data:
        raise UserError("there is nothing to tokenize: give a file, folder or glob as --data.")
    folder = Path(settings.out)
    for name in ("train.bin", "val.bin", "tokenizer.json"):
        if (folder / name).exists() and not settings.overwrite:
            raise UserError(f"{folder / name} exists: give another --out, or --overwrite to replace it.")
    wanted = load_tokenizer(settings.tokenizer) if settings.tokenizer else settings.vocab_size
    cache = folder / ".preparing"  # on the same disk, and kept if this is interrupted
    tokenizer, text = text_corpus(settings, wanted, cache)
    train = [span for spans in text.read() for span in spans]
    text.say_what_was_read()

    staged = cache / "staged"  # Old files stay until all the new ones are whole.
    shutil.rmtree(staged, ignore_errors=True)
    with write_atomically(staged / "tokenizer.json") as file:
        file.write(standalone_definition(tokenizer).encode())
    for name, spans in (("val.bin", text.val), ("train.bin", train)):
        _write_mask(staged / name.replace(".bin", "_mask.bin"), spans)
        with write_atomically(staged / name) as file:
            for span in spans:
                for start in range(0, len(span), 2**20):
                    file.write(span.cut(start, start + 2**20).ids().tobytes())
        core.say(f"{folder / name}: {sum(map(len, spans)):,} tokens")
    core.say(f"{folder / 'tokenizer.json'}: {tokenizer.size:,} ids")
    _move_in(staged, folder)
    shutil.rmtree(cache)


def _move_in(staged: Path, folder: Path) -> None:
    """train.bin goes first and comes last, so that it is never paired with stale files."""
    for name in ("train.bin", "train_mask.bin", "val_mask.bin"):
        (folder / name).unlink(missing_ok=True)
    for path in sorted(staged.iterdir(), key=lambda path: path.name == "train.bin"):
        path.replace(folder / path.name)


def _write_mask(path: Path, spans: list[Span]) -> None:
    """Only data that rules out some of its tokens has one."""
    if any(span.mask_path for span in spans):
        with write_atomically(path) as file:
            for span in spans:
                for start in range(0, len(span), 2**20):
                    size = min(2**20, len(span) - start)
                    file.write(read_pieces([(span, start, size, 0)], size)[1].tobytes())


if __name__ == "__main__":
    core.run_script(main)
