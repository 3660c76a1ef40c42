"""Models that only predict: a teacher, a reference, or the copy of a policy that is sampled from.

Autocast casts a frozen matrix at every call, and any matrix at every replay of a CUDA graph. These hold theirs cast.
"""

from copy import deepcopy
from typing import Any

import torch
from torch import nn

import core


def freeze(model: core.LanguageModel, device: torch.device, dtype: torch.dtype) -> core.LanguageModel:
    """In place. It must then run under autocast to `dtype`."""
    for weight in _matrices(model):
        weight.data = weight.data.to(dtype)
    return model.requires_grad_(False).to(device).eval()


def cast_copy(model: core.LanguageModel, dtype: torch.dtype) -> core.LanguageModel:
    """The model itself is left as it is, since a signal may save it at any moment. All but the matrices is shared."""
    copies: dict[int, Any] = {id(x): x for x in (*model.parameters(), *model.buffers(), model._frozen)}
    copies |= {id(weight): nn.Parameter(weight.detach().to(dtype), False) for weight in _matrices(model)}
    return deepcopy(model, copies)


def _matrices(model: nn.Module) -> list[nn.Parameter]:
    """Not the embedding, which sets the dtype of the residual stream."""
    tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    return [weight for weight in model.parameters() if weight.ndim == 2 and weight not in tables]


def weights_digest(model: nn.Module) -> str:
    """Of the first values of each weight, which any training changes."""
    return core.digest(*(w.detach().flatten()[:256].float().cpu().numpy().tobytes() for w in model.parameters()))
