"""Runs any script on the emulated card.

python -m tests.emulated_cuda T4 pretrain.py --data=books/
python -m tests.emulated_cuda --taken_gib=40 H100 sft.py --data=chats.jsonl
torchrun --nproc_per_node 2 -m tests.emulated_cuda H100 pretrain.py --batch_size=32
"""

import argparse
import runpy
import sys
from pathlib import Path

from tests.emulated_cuda import install

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--taken_gib", type=float, default=0, help="memory that another process holds")
parser.add_argument("card", choices=["H100", "T4"])
parser.add_argument("script")
parser.add_argument("flags", nargs=argparse.REMAINDER)
given = parser.parse_args()

card = install(given.card)
card.share_with_another_process(int(given.taken_gib * 2**30))
print(f"This {given.card} is emulated: no speed that follows is a GPU's.", file=sys.stderr)
sys.argv = [given.script, *given.flags]
sys.path.insert(0, str(Path(given.script).resolve().parent))
runpy.run_path(given.script, run_name="__main__")
