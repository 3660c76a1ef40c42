"""Our models, in the formats that other programs run."""
