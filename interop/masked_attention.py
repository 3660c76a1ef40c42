"""Keeps packed documents apart in a model that calls torch's attention, but takes no mask for it."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode


class MaskedAttention(TorchFunctionMode):
    """Adds a mask to each call of scaled_dot_product_attention, for models that take none themselves."""

    def __init__(self, visible: Tensor) -> None:
        super().__init__()
        self.visible = visible

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.scaled_dot_product_attention:
            return func(*args, **kwargs or {})
        options = dict(zip(("attn_mask", "dropout_p", "is_causal"), args[3:], strict=False)) | (kwargs or {})
        own, mask = options.get("attn_mask"), self.visible
        if own is not None:  # a sliding window, say
            mask = own & mask if own.dtype == torch.bool else torch.where(mask, own, -math.inf)
        options.update(attn_mask=mask, is_causal=False)
        return func(*args[:3], **options)
