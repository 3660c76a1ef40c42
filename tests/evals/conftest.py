"""Fixtures that the tests in this folder share."""

import pytest
import torch

from tests.helpers import hf_folder, open_model


@pytest.fixture(params=["llama", "gpt2"])
def reference(request):
    """The summed log-probability of the ids after the first `given`, by transformers' own loss; and `encode`."""
    model = hf_folder("hf", request.param)

    def log_probability(ids, given=1):
        labels = torch.tensor([[-100] * given + ids[given:]])
        return -model(torch.tensor([ids]), labels=labels).loss.item() * (len(ids) - given)

    backend = open_model("hf").tokenizer.backend
    return log_probability, lambda text: backend.encode(text).ids
