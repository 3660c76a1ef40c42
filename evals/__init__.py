"""Tasks, rewards and their scores. Private to the recipes and tools: nothing here is a stable interface."""
