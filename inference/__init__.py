"""Fast generation, for one prompt or for many. Start with `engine.py`. Private to the recipes and tools."""
