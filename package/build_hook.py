"""Builds the wheel: the repository's flat layout goes under the one name `stockpot`, and its imports follow it."""

import re
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_MODULES = ("core", "pretrain", "cpt", "sft", "finetune_mix", "dpo", "grpo", "sample")
_PACKAGES = ("runtime", "loaders", "interop", "inference", "evals", "training", "tools")


def _with_prefixed_imports(source: str) -> str:
    ours = "|".join(_MODULES + _PACKAGES)
    source = re.sub(rf"^( *)from ({ours})\b(?=[\w.]* import )", r"\1from stockpot.\2", source, flags=re.MULTILINE)
    source = re.sub(rf"^( *)import ({ours})\b(?=[\w.]* as )", r"\1import stockpot.\2", source, flags=re.MULTILINE)
    return re.sub(rf"^( *)import ({ours})(?=$|  #)", r"\1from stockpot import \2", source, flags=re.MULTILINE)


class Hook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            raise SystemExit("stockpot has no editable install: leave out -e, or run the recipes where they are.")
        root = Path(self.root)
        self._staging = tempfile.TemporaryDirectory()
        paths = [root / f"{name}.py" for name in (*_MODULES, "package/__init__", "package/__main__")]
        for package in _PACKAGES:
            paths += sorted(root.glob(f"{package}/**/*.py"))
        for path in paths:
            name = path.relative_to(root).as_posix().removeprefix("package/")
            staged = Path(self._staging.name, name)
            staged.parent.mkdir(parents=True, exist_ok=True)
            staged.write_text(_with_prefixed_imports(path.read_text("utf-8")), "utf-8")
            build_data["force_include"][str(staged)] = f"stockpot/{name}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._staging.cleanup()
