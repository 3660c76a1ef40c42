"""What the recipes add to a plain `core.Run`. None of it is public."""
