"""Cleans a pile of documents, for tools.clean."""
