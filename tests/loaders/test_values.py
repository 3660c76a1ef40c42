"""Nested values that a table stores as text."""

import json
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from loaders.read.values import decoded
from tests.helpers import Payload

NESTED = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
)


@given(st.lists(NESTED, max_size=3))
def test_a_cell_is_decoded_from_json_and_from_repr(value):
    assert decoded(json.dumps(value)) == value
    assert decoded(repr(value)) == value


def test_decoding_a_cell_runs_nothing():
    for cell in ("[open('ran', 'w')]", "[array(open('ran', 'w'))]", f"[{Payload()}]", "[" * 9999):
        assert decoded(cell) == cell
    assert not Path("ran").exists()
