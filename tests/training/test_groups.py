"""GRPO packs its groups of answers into rows."""

from hypothesis import given
from hypothesis import strategies as st

import grpo
from inference.completion import Completion
from runtime.plan import Plan
from training.groups import Group, pack_completions
from training.rl_prompts import EncodedPrompt


@given(st.lists(st.lists(st.tuples(st.integers(1, 9), st.integers(0, 1)), min_size=2, max_size=4), max_size=5))
def test_packing_keeps_each_token_with_its_advantage_and_counts_all(drawn):
    groups, expected = [], []
    for number, samples in enumerate(drawn):
        completions = [Completion([10 * number + n] * length, [], "", "eos") for n, (length, _) in enumerate(samples)]
        groups.append(Group(EncodedPrompt(None, [1, 2, 3], ""), completions, [reward for _, reward in samples]))
    advantages = [grpo.group_advantages(group.rewards) for group in groups]
    for group, own in zip(groups, advantages, strict=True):
        if not group.is_equal:
            expected += [(i, a) for c, a in zip(group.completions, own.float().tolist(), strict=True) for i in c.ids]
    batches = pack_completions(groups, advantages, Plan(16, 2, *[1] * 7), keep_all=False)
    got = [pair for b in batches for pair in zip(b.target_ids.tolist(), b.extras["advantages"].tolist(), strict=True)]
    assert got == expected
    n_tokens = sum(length for samples in drawn for length, _ in samples)
    assert sum(batch.extras["count"] for batch in batches) == (n_tokens if expected else 0)
