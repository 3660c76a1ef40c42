"""What `import core` needs, and what pretraining on token files does."""

import sys

from tests.helpers import ROOT, TINY, run

# It hides each installed package that neither torch nor numpy requires, and then imports core.
IMPORT_CORE = """
import sys
from importlib import metadata

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

required = set()
waiting = ["torch", "numpy"]
while waiting:
    name = canonicalize_name(waiting.pop())
    if name in required:
        continue
    required.add(name)
    for requirement in map(Requirement, metadata.requires(name) or []):
        if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
            waiting.append(requirement.name)

for module, packages in metadata.packages_distributions().items():
    if required.isdisjoint(map(canonicalize_name, packages)):
        sys.modules[module] = None

import core

print(*(name for name, module in sys.modules.items() if module is None))
"""


def test_core_imports_with_only_torch_and_numpy():
    hidden = run([sys.executable, "-c", IMPORT_CORE], cwd=ROOT).stdout.split()
    assert {"tqdm", "tokenizers", "chardet", "transformers"} <= set(hidden)


def test_pretraining_on_token_files_needs_no_more(tokens):
    flags = TINY | {"data": str(tokens), "vocab_size": 64, "max_steps": 2, "out": str(tokens.parent / "out")}
    as_in_a_terminal = "sys.stdout.isatty = lambda: True"
    script = f"{IMPORT_CORE}\n{as_in_a_terminal}\nimport pretrain\npretrain.main(**{flags})"
    assert "step 2/2  loss" in run([sys.executable, "-c", script], cwd=ROOT).stdout
