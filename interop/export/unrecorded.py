"""Exports that kept no record of their files. One is replaced only if the new one differs in its weights alone."""

from pathlib import Path
from typing import Any

from loaders.encode.prelude import own_template
from runtime.files import digest, read_json

EXPORT_MARK = {"exported_by": "stockpot"}
GGUF_MARK = "stockpot.exported"
_CARD_SEAL = "<!-- Written by stockpot ({}). Once you edit this card, exports keep it. -->\n"
# These tell of the export, and not of the model.
_INCIDENTAL_KEYS = (
    *EXPORT_MARK,
    "torch_dtype",
    "transformers_version",
    "auto_map",
    "_name_or_path",
    "base_model_name_or_path",
)
_OUR_GGUF_TYPES = ("ALL_F32", "MOSTLY_F16", "MOSTLY_BF16", "MOSTLY_Q8_0")


def has_export_mark(folder: Path) -> bool:
    """An adapter has it in generation_config.json, since peft warns of a key that it lacks."""
    marked = "generation_config.json" if (folder / "adapter_config.json").exists() else "config.json"
    return EXPORT_MARK.items() <= read_json(folder / marked).items()


def is_untouched_card(path: Path) -> bool:
    """Whether it is empty, or ends in the digest of the rest."""
    text = path.read_text("utf-8", "replace")
    *body, last = text.splitlines(keepends=True) or [""]
    return not text or last == _CARD_SEAL.format(digest("".join(body)))


def is_same_but_for_weights(old: Path, new: Path) -> bool:
    """Of two versions of one of a folder's files."""
    if not (old.is_file() and new.is_file()):
        return False
    if old.suffix == ".json":
        return _settings_in(old) == _settings_in(new)
    if old.suffix == ".jinja":
        return old.read_text("utf-8", "replace") == own_template(new.read_text("utf-8"))
    return old.suffix == ".safetensors" or old.read_bytes() == new.read_bytes()


def only_adds_settings(old: Path, new: Path) -> bool:
    return _settings_in(new).items() <= _settings_in(old).items()


def _settings_in(path: Path) -> dict[str, Any]:
    settings = {key: value for key, value in read_json(path).items() if key not in _INCIDENTAL_KEYS}
    if isinstance(settings.get("chat_template"), str):  # Those exports had no prelude.
        settings["chat_template"] = own_template(settings["chat_template"])
    return settings


def is_same_gguf_but_for_weights(old: Path, new: Path) -> bool:
    """llama-quantize copies the mark, but gives the file a type that we lack, or a name that it does not hold."""
    import gguf

    def read(path: Path) -> tuple[int, dict[str, Any]]:
        fields = gguf.GGUFReader(path).fields
        values = {key: field.contents() for key, field in fields.items() if not key.startswith(("GGUF.", "stockpot."))}
        values.pop("tokenizer.chat_templates", None)  # Their names change with the prelude.
        templates = {own_template(values.pop(key)) for key in list(values) if ".chat_template" in key}
        return values.pop("general.file_type"), values | {"templates": templates}

    try:
        old_type, old_values = read(old)
    except (ValueError, KeyError, IndexError):  # It is damaged.
        return False
    return old_type in [gguf.LlamaFileType[name] for name in _OUR_GGUF_TYPES] and old_values == read(new)[1]
