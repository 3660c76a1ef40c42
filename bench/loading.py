"""Peak memory of loading a model, over the interpreter's own, as a multiple of the weights that it then holds."""

from typing import Any

import core
from bench.harness import peak_mib
from interop.hf_loading import LoadOptions
from interop.load import load_model

ckpt: str = "HuggingFaceTB/SmolLM2-135M"  # any model that stockpot opens
tokenizer: str = ""  # needed only if the checkpoint carries none
import_module: str = ""  # a package to import first
trust_remote_code: bool = False  # allow the Python files that come with the model to run


def main(**overrides: Any) -> None:
    settings = core.read_settings(__name__, overrides, machine=())
    before = peak_mib()
    model = load_model(settings.ckpt, LoadOptions.from_settings(settings)).model
    for weight in model.parameters():
        weight.sum()  # a mapped weight takes memory only once it is read
    weights, peak = sum(weight.nbytes for weight in model.parameters()) / 2**20, peak_mib() - before
    print(f"{settings.ckpt}: {weights:.0f} MiB of weights, a peak of {peak:.0f} MiB: {peak / weights:.2f}x")


if __name__ == "__main__":
    core.run_script(main)
