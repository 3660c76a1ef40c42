"""Imports modules from the text at the end of a bundle. Every bundle holds a copy of this file."""

import ast
import importlib.abc
import importlib.util
import linecache
import os
import re
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any


class _Library(importlib.abc.MetaPathFinder, importlib.abc.ExecutionLoader):
    """Finds and loads the modules of one bundle."""

    def __init__(self, bundle: Path, text: str) -> None:
        self.bundle = bundle
        self.bootstrap = ""  # Code that makes the library importable in another process
        self.texts: dict[str, str] = {}
        self.files: dict[str, str] = {}
        self.lines_above: dict[str, int] = {}
        for node in ast.parse(text).body:
            match node:
                case ast.Assign([ast.Subscript(ast.Name("_LIBRARY"), ast.Constant(str(file)))]):
                    name = file.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
                    self.texts[name] = ast.literal_eval(node.value).removeprefix("\n")
                    self.files[name] = file
                    self.lines_above[name] = node.value.lineno

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name in self.texts:
            return importlib.util.spec_from_loader(name, self)
        if name == "stockpot":
            return ModuleSpec(name, None, is_package=True)
        if name.removeprefix("stockpot.") in self.texts:
            return ModuleSpec(name, _Alias())
        return None

    def is_package(self, name: str) -> bool:
        return self.files[name].endswith("/__init__.py")

    def get_filename(self, name: str) -> str:
        return str(self.bundle / self.files[name])  # No such file exists, so `inspect` calls get_source.

    def get_source(self, name: str) -> str:
        return self.texts[name]

    def get_code(self, name: str) -> CodeType:
        """Compiles the text at its place in the bundle, so that a traceback names the line to edit."""
        padding = "\n" * self.lines_above[name]
        return compile(padding + self.texts[name], self.bundle, "exec", dont_inherit=True)

    def forget_namesakes(self) -> None:
        """Forgets the modules that have our names, unless all came from a bundle with the same text."""
        imported = self.texts.keys() & sys.modules.keys()
        if imported and all(map(self._has_our_text, imported)):
            return
        for name in list(sys.modules):
            if name.partition(".")[0] in ("stockpot", *self.texts):
                del sys.modules[name]

    def _has_our_text(self, name: str) -> bool:
        loader = getattr(sys.modules[name], "__loader__", None)
        return getattr(loader, "texts", {}).get(name) == self.texts[name]


class _Alias(importlib.abc.Loader):
    """Makes `stockpot.core`, as the installed package spells it, the same module as `core`."""

    def create_module(self, spec: ModuleSpec) -> None:
        # In exec_module this would be too late: a circular import would find the empty placeholder.
        self.module = importlib.import_module(spec.name.removeprefix("stockpot."))

    def exec_module(self, placeholder: ModuleType) -> None:
        sys.modules[placeholder.__name__] = self.module


def install(recipe: dict[str, Any], recipe_name: str) -> None:
    """Makes the library importable, and gives the recipe, whose globals these are, its own docstring and source."""
    bundle = Path(os.path.abspath(recipe["__file__"]))
    text = bundle.read_text("utf-8-sig")
    library = _Library(bundle, text)
    library.forget_namesakes()
    sys.meta_path.insert(0, library)
    path = f"Path({str(bundle)!r})"
    library.bootstrap = f"{recipe['_importer']}sys.meta_path.insert(0, _Library({path}, {path}.read_text('utf-8-sig')))"

    source = text.partition("\n\n# THE LIBRARY #")[0]
    source = re.sub(r"(?ms)^# The library is at the end of this file.*?^exec\(.*?\n\n", "", source, count=1)
    source = re.sub(r"(?s)\A# /// script\n.*?# ///\n", "", source)
    # `inspect` looks up a module's source by __file__. Under another spelling of the same path it
    # finds the recipe alone, while tracebacks still read the whole bundle.
    spelling = os.path.join(bundle.parent, ".", bundle.name)
    linecache.cache[spelling] = (len(source), None, source.splitlines(keepends=True), spelling)
    recipe["__file__"] = spelling
    if docstring := ast.get_docstring(ast.parse(source)):
        old_name = rf"\b{re.escape(recipe_name)}(?=\.py\b|\.main\b)"
        recipe["__doc__"] = re.sub(old_name, lambda _: bundle.stem, docstring)
