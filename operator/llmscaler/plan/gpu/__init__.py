"""Judges whether a GPU is free."""
