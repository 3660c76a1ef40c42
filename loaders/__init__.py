"""Data in, rows of tokens out: read/ turns files into records, and encode/ those into ids. None of it is public."""
