"""Text in, rows of tokens out. Private to the recipes and tools: nothing in this package is a stable interface."""
