"""Writes a recipe, and all of stockpot that it uses, as one readable file with the settings on top.

python -m tools.bundle sft.py --out=train.py
"""

import ast
import builtins
import inspect
import re
import sys
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from json import dumps
from pathlib import Path
from typing import Any

import core
from core import UserError
from interop.files import parsing

out: str = ""  # the file to write; by default the recipe's own name, in dist/
overwrite: bool = False  # replace `out` even if it is no bundle, or one that has been edited

_SOURCE_ROOT = Path(inspect.getfile(core)).parent
_BUNDLED = ("core", "loaders", "inference", "evals", "interop")  # what a recipe may import
_BASE_REQUIREMENTS = ["torch>=2.11", "numpy", "tokenizers>=0.21,<1", "chardet>=7.8", "xopen>=2.1"]
_REQUIREMENTS = {"pretrain": _BASE_REQUIREMENTS, "sample": [*_BASE_REQUIREMENTS, "safetensors"]}
_SEAL = "# Bundled by stockpot, with the digest {}\n"  # tells whether the file was edited since
_Import = ast.Import | ast.ImportFrom


def main(recipe: str | Path = "", *others: str, **overrides: Any) -> None:
    """Bundles a recipe, or your own copy of one, with the settings above."""
    settings = core.read_settings(__name__, overrides, machine=())
    if not recipe or others:
        raise UserError("name one recipe to bundle, such as sft.py.")
    places = [Path(recipe), *(folder / f"{str(recipe).removesuffix('.py')}.py" for folder in (Path(), _SOURCE_ROOT))]
    if not (path := next((place for place in places if place.is_file()), None)):
        raise UserError(f"there is no recipe {str(recipe)!r}: name one such as sft.py, or a file of your own.")
    target = Path(settings.out or Path("dist", path.name))
    if target.is_dir() or target.resolve() == path.resolve():
        raise UserError(f"--out={target} is a folder, or the recipe itself: name another file.")
    if target.exists() and not settings.overwrite and not _is_unedited(target.read_text("utf-8", "replace")):
        raise UserError(f"{target} is not a bundle, or has been edited: give another --out, or --overwrite.")
    text = _bundled(_Module(path), target.name)
    with core.write_atomically(target) as file:
        file.write((text + _SEAL.format(core.digest(text))).encode())
    core.say(f"Wrote {target}: {len(text.splitlines()):,} lines.")


def _is_unedited(text: str) -> bool:
    body = text[: -len(_SEAL.format(core.digest("")))]
    return text == body + _SEAL.format(core.digest(body))


def _own_file(dotted: str) -> Path | None:
    """The file of one of our modules, named as in the repository or as in the installed package."""
    parts = dotted.removeprefix("stockpot.").split(".")
    path = _SOURCE_ROOT.joinpath(*parts).with_suffix(".py") if parts[0] in _BUNDLED else None
    return path if path and path.is_file() else None


def _own_imports(node: ast.AST) -> Iterator[tuple[Path, str]]:
    """Each file of ours that the statement imports, and the line, if any, that binds the same name in a bundle."""
    if not isinstance(node, _Import):
        return
    package = getattr(node, "module", None)
    for alias in node.names:
        name = f"{package}.{alias.name}" if package else alias.name
        top = _SOURCE_ROOT / name.removeprefix("stockpot.").partition(".")[0]
        module, parent = _own_file(name), _own_file(package or "")
        binds_one_name = len(node.names) == 1 and (alias.asname or "." not in name)
        if module and (package or binds_one_name):  # import core; from loaders import chat
            yield module, f"{alias.asname or alias.name} = sys.modules[__name__]  # {module.name} is part of this file"
        elif parent and not alias.asname:  # from core import say
            yield parent, ""
        elif top.name in ("stockpot", "tools", *_BUNDLED) or top.with_suffix(".py").is_file():
            raise UserError(
                f"a bundle cannot keep `{ast.unparse(node)}`: import only from {', '.join(_BUNDLED)}, one module "
                "to a line, and rename nothing."
            )


def _names_in(tree: ast.AST, use: type) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, use)}


class _Module:
    """A source file, from which the statements that belong at the top of the bundle are taken out one by one."""

    def __init__(self, path: Path) -> None:
        with parsing(path):
            self.lines = path.read_text("utf-8-sig").split("\n")
            self.tree = ast.parse("\n".join(self.lines))
        self.path, self._gone = path, set[int]()

    def take(self, node: ast.stmt) -> str:
        """Removes a statement, the comments above it and a blank line below it. Returns the first two."""
        first = node.lineno - 1
        while first and self.lines[first - 1].startswith("#"):
            first -= 1
        stop = node.end_lineno or node.lineno
        self._gone.update(range(first, stop))
        if self.lines[stop : stop + 1] == [""]:
            self._gone.add(stop)
        return "\n".join(self.lines[first:stop])

    def take_settings(self) -> dict[str, str]:
        """Typed constants that are plain values, and so can stand before any import."""
        nodes = [node for node in self.tree.body if isinstance(node, ast.AnnAssign) and node.value]
        plain = [node for node in nodes if not _names_in(node.value or node, ast.Load)]
        return {name: self.take(node) for node in plain if (name := ast.unparse(node.target))[0] != "_"}

    def take_imports(self) -> Iterator[_Import]:
        """Removes and yields the top-level imports, including those in a recipe's try block."""
        for node in self.tree.body:
            is_guard = isinstance(node, ast.Try) and all(any(_own_imports(inner)) for inner in node.body)
            if is_guard or isinstance(node, _Import):
                self.take(node)
                yield from (inner for inner in ast.walk(node) if isinstance(inner, _Import))

    def defined_names(self) -> set[str]:
        names = {node.name for node in self.tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)}
        assignments = (node for node in self.tree.body if isinstance(node, ast.Assign | ast.AnnAssign))
        targets = (t for node in assignments for t in (node.targets if isinstance(node, ast.Assign) else [node.target]))
        return names | {name for target in targets for name in _names_in(target, ast.Store)}

    def rest(self) -> str:
        """The remaining source. Imports of our modules inside a function become a binding, or `pass`."""
        lines, gone = list(self.lines), set(self._gone)
        for node in ast.walk(self.tree):
            if isinstance(node, _Import) and (bindings := [line for _, line in _own_imports(node)]):
                todo = list(filter(None, bindings)) or [f"pass  # {node.names[0].name} is part of this file"]
                lines[node.lineno - 1] = textwrap.indent("\n".join(todo), " " * node.col_offset)
                gone.update(range(node.lineno, node.end_lineno or 0))
        return "\n".join(line for number, line in enumerate(lines) if number not in gone).strip()


def _needed_by(module: _Module, found: set[Path]) -> Iterator[_Module]:
    """Our modules that it imports, directly or not, in dependency order, and then the module itself."""
    for path in sorted({path for node in ast.walk(module.tree) for path, _ in _own_imports(node)}):
        if path not in found:
            found.add(path)
            yield from _needed_by(_Module(path), found)
    yield module


def _merged_imports(nodes: list[_Import]) -> tuple[str, dict[str, set[str]]]:
    """One statement for each library, and what each name that they bind stands for."""
    plain, by_library, bindings, meanings = {"import sys"}, defaultdict(set), set(), defaultdict(set)
    for node in nodes:
        own, library = list(_own_imports(node)), getattr(node, "module", None)
        bindings |= {line for _, line in own if line}
        if own or library == "__future__":
            continue
        for alias in node.names:
            if library:
                by_library[library].add(ast.unparse(alias))
            else:
                plain.add(f"import {ast.unparse(alias)}")
            meanings[alias.asname or alias.name].add(f"{library}.{alias.name}" if library else alias.name)
    lines = sorted(plain)
    for library, names in sorted(by_library.items()):
        lines.append(f"from {library} import {', '.join(sorted(names))}")
    return "\n".join([*lines, "", *sorted(bindings)]), meanings


def _libraries(module: _Module) -> set[str]:
    """What it imports that is neither ours nor Python's."""
    nodes = [node for node in ast.walk(module.tree) if isinstance(node, _Import) and not any(_own_imports(node))]
    names = {getattr(node, "module", None) or alias.name for node in nodes for alias in node.names}
    return {name.partition(".")[0] for name in names} - sys.stdlib_module_names


def _machine_settings(recipe: _Module, everything: dict[str, str]) -> dict[str, str]:
    """The settings of core.py that the recipe asks `read_settings` for."""
    for node in ast.walk(recipe.tree):
        if isinstance(node, ast.keyword) and node.arg == "machine" and isinstance(node.value, ast.Tuple | ast.List):
            return {name: lines for name, lines in everything.items() if repr(name) in ast.unparse(node.value)}
    return everything


def _refuse_clashes(modules: list[_Module], meanings: dict[str, set[str]], machine: set[str]) -> None:
    """Refuses a name with two definitions. `meanings` has the imports'. A recipe may redefine a `machine` setting."""
    *parts, recipe = modules
    for module in modules:
        for name in module.defined_names() - (machine if module is parts[0] else set()):
            meanings[name].add(module.path.name)
    for name in {name for part in parts for name in _names_in(part.tree, ast.Load)} & recipe.defined_names():
        if hasattr(builtins, name):
            meanings[name].add("Python's builtins")
    for name, places in meanings.items():
        if len(places) > 1:
            raise UserError(f"{name} would mean two things in one file ({', '.join(sorted(places))}): rename yours.")


def _bundled(recipe: _Module, file_name: str) -> str:
    modules = sorted(_needed_by(recipe, set()), key=lambda module: module.path != _own_file("core"))
    parts = modules[:-1]  # core.py first; the recipe is last
    if not parts:
        raise UserError(f"{recipe.path} does not import core: name a recipe, such as sft.py.")
    own, machine = recipe.take_settings(), parts[0].take_settings()
    imports, meanings = _merged_imports([node for module in modules for node in module.take_imports()])
    _refuse_clashes(modules, meanings, set(machine))

    about = recipe.take(recipe.tree.body[0]) if ast.get_docstring(recipe.tree) else ""
    requirements = _REQUIREMENTS.get(recipe.path.stem, [*_BASE_REQUIREMENTS, "datasets", "safetensors"])
    if unlisted := _libraries(recipe) - {re.split("[><]", requirement)[0] for requirement in requirements}:
        core.warn(f"the bundle neither holds nor installs {', '.join(sorted(unlisted))}: bring that along yourself.")
    contents = ", ".join(part.path.relative_to(_SOURCE_ROOT).as_posix() for part in parts)
    sections = [
        f'# /// script\n# requires-python = ">=3.10"\n# dependencies = {dumps(requirements)}\n# ///\n'
        + re.sub(rf"\b{recipe.path.stem}(\.py\b|(?=\.main))", lambda m: Path(file_name).stem + m[1], about),
        "from __future__ import annotations",
        "\n".join((own | {k: v for k, v in _machine_settings(recipe, machine).items() if k not in own}).values()),
        textwrap.fill(
            f"The recipe's main() is at the end of this file. Before it come {contents}.",
            120, initial_indent="# ", subsequent_indent="# ",
        ),
        imports,
    ]  # fmt: skip
    for module in modules:
        title = module.path.name if module is recipe else module.path.relative_to(_SOURCE_ROOT).as_posix()
        sections.append(f"\n{'#' * 120}\n# {title}\n{'#' * 120}\n\n{module.rest()}")
    return "\n\n".join(sections) + "\n"


if __name__ == "__main__":
    core.run_script(main)
