"""Generation for many prompts. Start with `engine.py`. Private to the recipes and tools."""
