"""What `import core` needs."""

import sys

from tests.helpers import ROOT, run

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
