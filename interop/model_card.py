"""Writes a model card from what a checkpoint and its run's files say, and tells our cards from the user's."""

import csv
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from json import dumps, loads
from pathlib import Path
from typing import Any, NamedTuple

import core
from core import UserError
from interop.adapter import Adapter
from interop.character_vocabulary import is_character_vocabulary
from interop.hub import looks_like_hub_id, read_json
from interop.llama_family import to_hf_config
from interop.load import checkpoint_in
from interop.older_formats import read_any_checkpoint

_CARD_SEAL = "<!-- Written by stockpot ({}). Once you edit this card, exports keep it. -->\n"
_HYPERPARAMETERS = (
    "lr", "min_lr", "schedule", "warmup_steps", "weight_decay", "global_tokens", "seq_len", "lora_rank", "lora_alpha",
)  # fmt: skip


class CardFacts(NamedTuple):
    metadata: dict[str, Any]  # the front matter. A caller may add to it, or change `library_name`.
    table: dict[str, str]


def card_facts(name: str, loaded: core.Pretrained) -> CardFacts:
    """What is known of the model that `load_model(name)` gave."""
    model, tokenizer = loaded.model, loaded.required_tokenizer(name)
    metadata: dict[str, Any] = {"library_name": "transformers", "pipeline_tag": "text-generation", "tags": ["stockpot"]}
    table = {
        "Architecture": _model_type(model),
        "Parameters": f"{_exported_parameters(model, tokenizer):,}",
        "Context": f"{model.context:,} tokens",
        "Format": "chat, by the tokenizer's template" if tokenizer.chat_template else "plain text",
    }
    path = checkpoint_in(Path(name))
    saved = {} if loaded.is_hugging_face else read_any_checkpoint(path)
    if core.FORMAT_KEY not in saved:
        return CardFacts(metadata, table | {"Converted from": _public_name(name, "model")[0]})
    table |= {"Steps": f"{saved['step']:,}", "Optimizer": saved["optimizer"] or ""}
    if "val_loss" in saved:
        table["Validation loss"] = f"{saved['val_loss']:.4f}"

    settings, log = _own_run_files(saved, path.parent)
    for key, label, kind, names in (
        ("base_model", "Base model", "model", [settings.get("base")]),
        ("datasets", "Data", "dataset", _data_names(settings)),
    ):
        public = dict(_public_name(name, kind) for name in names if name)
        table[label] = core.some_names(filter(None, public))
        if hub_ids := [name for name, is_on_hub in public.items() if is_on_hub]:
            metadata[key] = hub_ids[0] if kind == "model" else hub_ids
    if row := _row_at(log, saved["step"]):
        table["Tokens seen, with any padding"] = f"{int(row['tokens']):,}"
    names = [name for name in _HYPERPARAMETERS if settings.get("lora_rank") or not name.startswith("lora_")]
    values = {name: settings[name] for name in names if settings.get(name) is not None}
    shown = (f"{name}={value:.4g}" if isinstance(value, float) else f"{name}={value}" for name, value in values.items())
    return CardFacts(metadata, table | {"Settings": ", ".join(shown)})


def usage_snippet(name: str, loaded: core.Pretrained, import_module: str = "", load_model: str = "") -> str:
    """Python that generates from the folder or Hub id `name`. `load_model` replaces the lines that set `model`."""
    model, tokenizer = loaded.model, loaded.required_tokenizer(name)
    arguments = dumps(name, ensure_ascii=False) + (", trust_remote_code=True" if getattr(model, "code", None) else "")
    lines = ["from transformers import AutoModelForCausalLM, AutoTokenizer", ""]
    if package := import_module or ("sn38.architectures" if _model_type(model).startswith("sn38-") else ""):
        lines[1:] = [f"import {package}", "", f'getattr({package}, "register_all", lambda: None)()']
    lines.append(f"tokenizer = AutoTokenizer.from_pretrained({arguments})")
    lines.append(load_model or f"model = AutoModelForCausalLM.from_pretrained({arguments})")
    prompt = "Hi" if tokenizer.chat_template else "The"
    if is_character_vocabulary(tokenizer) and not set(prompt) <= tokenizer.backend.get_vocab().keys():
        prompt = tokenizer.backend.id_to_token(0)
    if tokenizer.chat_template:
        options = 'add_generation_prompt=True, return_dict=True, return_tensors="pt"'
        lines.append(f'messages = [{{"role": "user", "content": {dumps(prompt)}}}]')
        lines.append(f"inputs = tokenizer.apply_chat_template(messages, {options})")
    else:
        lines.append(f'inputs = tokenizer({dumps(prompt, ensure_ascii=False)}, return_tensors="pt")')
    lines.append(f"print(tokenizer.decode(model.generate(**inputs, max_new_tokens={min(64, model.context // 4)})[0]))")
    return "\n".join(lines)


def card_for(folder: Path, title: str, facts: CardFacts, usage: str) -> str:
    """The README.md that an export into `folder` should write: the one there, if it is the user's, else a new one."""
    readme = folder / "README.md"
    try:
        present = readme.read_bytes().decode() if readme.is_file() else ""
    except UnicodeError:
        raise UserError(f"{readme} is not UTF-8, and stays as it is: save it as that, or give another --out.") from None
    if not is_replaceable_card(present):
        return present
    front_matter = [f"{key}: {dumps(value)}" for key, value in facts.metadata.items()]  # JSON is YAML
    rows = [f"| {label} | {_table_cell(value)} |" for label, value in facts.table.items() if value]
    lines = ["---", *front_matter, "---", "", f"# {title}", "", "| | |", "|---|---|", *rows]
    text = "\n".join([*lines, "", "## Usage", "", "```python", usage, "```", "", ""])
    return text + _CARD_SEAL.format(core.digest(text))


def is_replaceable_card(text: str) -> bool:
    """Whether it is empty, or exactly as an export wrote it."""
    *body, last = text.replace("\r\n", "\n").splitlines(keepends=True) or [""]
    return not text or last == _CARD_SEAL.format(core.digest("".join(body)))


def _table_cell(text: str) -> str:
    return re.sub(r"([|*<`])", r"\\\1", " ".join(text.encode(errors="replace").decode().split()))


def _model_type(model: core.LanguageModel) -> str:
    if isinstance(model, core.Transformer):
        return to_hf_config(model.config)["model_type"]
    return model.hf_config["model_type"] if isinstance(model, Adapter) else ""


def _exported_parameters(model: core.LanguageModel, tokenizer: core.Tokenizer) -> int:
    """Our model is exported without the vocabulary rows that have no token."""
    if not isinstance(model, core.Transformer):
        return core.count_parameters(model)
    n_unused = (model.vocab_size - tokenizer.size) * model.config.n_embd * (1 if model.config.tie_embeddings else 2)
    return core.count_parameters(model) - n_unused


def _own_run_files(saved: Mapping[str, Any], folder: Path) -> tuple[dict[str, Any], list[dict[str, str]]]:
    """settings.json and log.csv, unless they are another run's: checkpoints get copied from folder to folder."""
    if not (folder / "settings.json").is_file():
        return {}, []
    with suppress(UserError, OSError, ValueError, KeyError, TypeError, csv.Error):  # a card never stops an export
        settings = read_json(folder / "settings.json")
        log = list(csv.DictReader((folder / "log.csv").read_text("utf-8").splitlines()))
        is_alike = all(settings[name] == saved["run"][name] for name in ("seq_len", "seed"))
        if is_alike and bool(settings.get("base")) == bool(saved["run"]["base"]) and _is_own_log(log, saved, folder):
            return settings, log
    core.warn(f"settings.json and log.csv in {folder} are not surely this checkpoint's, so the card leaves them out.")
    return {}, []


def _is_own_log(log: list[dict[str, str]], saved: Mapping[str, Any], folder: Path) -> bool:
    if "val_loss" in saved:  # best.pt
        return math.isclose(float(_row_at(log, saved["step"])["val_loss"]), saved["val_loss"], abs_tol=1e-6)
    if "resume" in saved:  # last.pt has the log until then
        rows = [row for row in loads(saved["resume"]["log"]) if "train_loss" in row]
        return bool(rows) and _row_at(log, int(rows[-1]["iter"]))["train_loss"] == rows[-1]["train_loss"]
    return core.read_checkpoint(folder / "last.pt")["run"] == saved["run"]  # a snapshot has no loss to compare


def _row_at(log: list[dict[str, str]], step: int) -> dict[str, str]:
    return next((row for row in log if row.get("iter") == str(step) and row.get("tokens")), {})


def _data_names(settings: Mapping[str, Any]) -> Iterator[str]:
    """The paths and Hub ids in `data`: names with commas, or a JSON list of sources."""
    data = settings.get("data") or ""
    if re.match(r"\s*\[\s*\{", data):
        yield from (str(source.get("path", "")) for source in loads(data) if source.get("weight") != 0)
    else:
        yield from (name.strip() for name in data.split(","))


def _public_name(name: str, kind: str) -> tuple[str, bool]:
    """A Hub id and True, or the last part of a path and False.

    data/books looks like a Hub id, and the run may have been elsewhere. So only what the Hub's cache has counts as one.
    """
    if looks_like_hub_id(name):
        with core.needs("a Hub id", "pip install huggingface_hub"):
            from huggingface_hub import constants
        if Path(constants.HF_HUB_CACHE, f"{kind}s--{name.replace('/', '--')}").is_dir():
            return name, True
        if "/" in name:
            core.warn(f"{name} is not in this machine's Hub cache, so the card names it as a file, and has no link.")
    last = re.split(r"[/\\]", re.sub(r"(://.*?)[?#].*", r"\1", name).rstrip("/\\"))[-1]  # a URL's query may be a key
    return last.strip("."), False
