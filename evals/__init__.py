"""Tasks, rewards and their scores. Only `exact_match.is_exact_match` is a stable interface."""
