"""Token files are read only with the tokenizer that made them."""

import pytest
import tokenizers

import core
from interop.tokenizer_search import tokenizer_for
from tests.helpers import small_tokenizer, train


def test_another_tokenizer_is_refused_but_not_one_that_only_adds_special_tokens(tokens, tmp_path):
    own = small_tokenizer(tokens)
    small_tokenizer(tmp_path, 290)
    with pytest.raises(core.UserError, match=r"another vocabulary than .*tokens/tokenizer\.json"):
        train(tokens, tokenizer="tokenizer.json", vocab_size=None)

    extended = tokenizers.Tokenizer.from_file(str(tokens / "tokenizer.json"))
    extended.add_special_tokens(["<|tool|>"])
    extended.save("tokenizer.json")
    assert tokenizer_for([tokens / "train.bin"], "tokenizer.json").size == own.size + 1
