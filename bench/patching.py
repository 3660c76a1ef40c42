"""Replaces one of stockpot's functions or constants, for a benchmark or a test."""

import importlib
import sys
from collections.abc import Callable
from typing import Any

_RECIPES = ("pretrain", "cpt", "sft", "finetune_mix", "dpo", "grpo", "sample")
_OURS = ("core", "runtime", "loaders", "interop", "inference", "evals", "training", "tools", *_RECIPES)


def patch_everywhere(name: str, value: Any, assign: Callable[[Any, str, Any], object] = setattr) -> None:
    """Each module that imports a name has its own binding, so a patch of one module may silently do nothing."""
    for recipe in _RECIPES:  # A module that was imported later would keep the patch for good.
        importlib.import_module(recipe)
    ours = [module for key, module in sys.modules.items() if key.partition(".")[0] in _OURS]
    owners = [module for module in ours if name in vars(module)]
    if len({id(vars(module)[name]) for module in owners}) != 1:
        raise LookupError(f"{name} must mean exactly one thing in stockpot's modules")
    for module in owners:
        assign(module, name, value)
