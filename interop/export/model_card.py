"""Writes a short model card from what a run's checkpoints say, and tells our cards from the user's."""

import math
import re
from collections.abc import Mapping
from json import dumps, loads
from pathlib import Path
from typing import Any, NamedTuple

import torch

import core
from core import UserError
from interop.character_vocabulary import is_character_vocabulary
from interop.hf_model import HFModel
from interop.hub import is_cached_hub_id
from interop.llama_family import to_hf_config
from interop.load import checkpoint_in
from runtime.checkpoint import as_checkpoint
from runtime.console import some_names
from runtime.files import digest
from runtime.trainable import count_parameters

_CARD_SEAL = "<!-- Written by stockpot ({}). Once you edit this card, exports keep it. -->\n"


class CardFacts(NamedTuple):
    metadata: dict[str, Any]  # the front matter. A caller may add to it, or change `library_name`.
    table: dict[str, str]  # a row with no value is left out


def card_facts(name: str, loaded: core.Pretrained) -> CardFacts:
    """What is known of the model that `load_model(name)` gave."""
    model = loaded.model
    tokenizer = loaded.required_tokenizer(name)
    n_parameters = count_parameters(model)
    if isinstance(model, core.Transformer):  # it is exported without the rows that have no token
        n_tables = 1 if model.config.tie_embeddings else 2
        n_parameters -= n_tables * (model.vocab_size - tokenizer.size) * model.config.n_embd
    metadata: dict[str, Any] = {"library_name": "transformers", "pipeline_tag": "text-generation", "tags": ["stockpot"]}
    table = {
        "Architecture": _model_type(model),
        "Parameters": f"{n_parameters:,}",
        "Context": f"{model.context:,} tokens",
    }
    path = checkpoint_in(Path(name))
    if not (saved := _peek_at(path)):
        return CardFacts(metadata, table | {"Converted from": _public_name(name, "model")})

    # Only a save that can be resumed has settings and a log. The one beside this may be another run's.
    last = saved if "resume" in saved else _peek_at(path.with_name("last.pt"))
    resume = last.get("resume", {}) if last.get("run") == saved.get("run") else {}
    settings = loads(resume.get("settings", "{}"))
    log = loads(resume.get("log", "[]"))
    base = settings.get("base", "")
    data = _data_names(settings)
    if is_cached_hub_id(base, "model"):
        metadata["base_model"] = base
    if not settings.get("mix"):  # which may leave some out
        datasets = [source for source in data if is_cached_hub_id(source, "dataset")]
        metadata |= {"datasets": datasets} if datasets else {}
    tokens = next((int(row["tokens"]) for row in log if row.get("tokens") and int(row["iter"]) == saved["step"]), 0)
    val_loss = saved.get("val_loss", math.nan)  # which grpo.py does not measure
    table |= {
        "Base model": _public_name(base, "model"),
        "Data": some_names(_public_name(source, "dataset") for source in data),
        "Mix": settings.get("mix", ""),
        "Steps": f"{saved['step']:,}",
        "Tokens, with any padding": f"{tokens:,}" if tokens else "",
        "Validation loss": "" if math.isnan(val_loss) else f"{val_loss:.4f}",
    }
    return CardFacts(metadata, table)


def usage_snippet(name: str, loaded: core.Pretrained, import_module: str = "", is_adapter: bool = False) -> str:
    """Python that generates from the folder or Hub id `name`."""
    model = loaded.model
    tokenizer = loaded.required_tokenizer(name)
    arguments = dumps(name, ensure_ascii=False) + (", trust_remote_code=True" if getattr(model, "code", None) else "")
    imports = "from transformers import AutoModelForCausalLM, AutoTokenizer"
    loading = f"model = AutoModelForCausalLM.from_pretrained({arguments})"
    if is_adapter:  # peft would keep the base's stop tokens
        imports = "from peft import AutoPeftModelForCausalLM\nfrom transformers import AutoTokenizer, GenerationConfig"
        loading = loading.replace("AutoModel", "AutoPeftModel", 1)
        loading += f"\nmodel.generation_config = GenerationConfig.from_pretrained({arguments})"
    lines = [imports, ""]
    if package := import_module or ("sn38.architectures" if _model_type(model).startswith("sn38-") else ""):
        lines[1:] = [f"import {package}", "", f'getattr({package}, "register_all", lambda: None)()']
    lines += [f"tokenizer = AutoTokenizer.from_pretrained({arguments})", loading]
    prompt = dumps(tokenizer.decode([0]) if is_character_vocabulary(tokenizer) else "Hello")
    if tokenizer.chat_template:
        options = 'add_generation_prompt=True, return_dict=True, return_tensors="pt"'
        lines.append(f'inputs = tokenizer.apply_chat_template([{{"role": "user", "content": {prompt}}}], {options})')
    else:
        lines.append(f'inputs = tokenizer({prompt}, return_tensors="pt")')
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
    rows = [f"| {label} | " + re.sub(r"([|*<`])", r"\\\1", text) + " |" for label, text in facts.table.items() if text]
    lines = ["---", *front_matter, "---", "", f"# {title}", "", "| | |", "|---|---|", *rows]
    text = "\n".join([*lines, "", "```python", usage, "```", "", ""])
    text = text.encode(errors="replace").decode()  # a file's name need not be UTF-8
    return text + _CARD_SEAL.format(digest(text))


def is_replaceable_card(text: str) -> bool:
    """Whether it is empty, or exactly as an export wrote it."""
    *body, last = text.replace("\r\n", "\n").splitlines(keepends=True) or [""]
    return not text or last == _CARD_SEAL.format(digest("".join(body)))


def _peek_at(path: Path) -> dict[str, Any]:
    """A checkpoint of ours, or nothing. `read_checkpoint` would read all its gigabytes to check them."""
    try:
        return as_checkpoint(torch.load(path, map_location="cpu", weights_only=True, mmap=True), path)
    except Exception:  # it is missing, damaged or another program's, none of which should stop an export
        return {}


def _model_type(model: core.LanguageModel) -> str:
    if isinstance(model, core.Transformer):
        return to_hf_config(model.config)["model_type"]
    return model.hf_config["model_type"] if isinstance(model, HFModel) else ""


def _data_names(settings: Mapping[str, Any]) -> list[str]:
    """From names with commas, or from a JSON list of sources."""
    data = settings.get("data") or settings.get("sources") or ""
    if re.match(r"\s*(\[\s*)?\{", data):
        sources = loads(data if data.lstrip().startswith("[") else f"[{data}]")
        return [source["path"] for source in sources if source.get("path") and source.get("weight") != 0]
    return [name.strip() for name in data.split(",") if name.strip()]


def _public_name(name: str, kind: str) -> str:
    """A Hub id whole, and of a path only the last part: the rest may name a person, and a URL's query may be a key."""
    return name if is_cached_hub_id(name, kind) else Path(re.sub(r"(://.*?)[?#].*", r"\1", name)).name
