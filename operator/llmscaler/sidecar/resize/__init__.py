"""Resizes an elastic engine in place."""
