"""What a forked process has imported before it starts."""

import gc
import importlib
from contextlib import suppress

_NEEDED = """
    torch._dynamo torch._dynamo.backends.debugging torch._functorch.aot_autograd torch.distributed.fsdp
    torch.distributed.tensor torch.distributed.run jinja2.sandbox safetensors.torch tokenizers tqdm.auto
    tests.processes cpt sft finetune_mix dpo grpo
"""

gc.disable()
for name in _NEEDED.split():
    importlib.import_module(name)
with suppress(ImportError):  # `make test-oldest` has none
    importlib.import_module("transformers.models.llama.modeling_llama")
gc.freeze()  # or each fork's collections would walk, and so copy, all that it has inherited
gc.enable()
