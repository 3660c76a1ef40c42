"""Changes a model's calls of torch's attention: to keep packed documents apart, and to reach a fused kernel."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from runtime.kernels import keys_for_fused_attention


class InterceptedAttention(TorchFunctionMode):
    """`visible` is added to the mask of each call of scaled_dot_product_attention, for a model that takes no mask."""

    def __init__(self, visible: Tensor | None) -> None:
        super().__init__()
        self.visible = visible

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.scaled_dot_product_attention:
            return func(*args, **kwargs or {})
        names = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
        options = dict(zip(names, args, strict=False)) | (kwargs or {})
        q = options.pop("query")
        k = options.pop("key")
        v = options.pop("value")
        if self.visible is not None:
            own = options.get("attn_mask")
            mask = self.visible
            if own is not None:  # a sliding window, say
                mask = own & mask if own.dtype == torch.bool else torch.where(mask, own, -math.inf)
            options.update(attn_mask=mask, is_causal=False)
        if options.get("enable_gqa"):
            k, v = keys_for_fused_attention(q, k, v, options.get("attn_mask"))
            options["enable_gqa"] = q.size(1) != k.size(1)
        return func(q, k, v, **options)
