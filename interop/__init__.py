"""Other people's models in, ours out. Private to the recipes and tools: nothing here is a stable interface."""
