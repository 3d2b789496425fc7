"""Builds the status and its conditions."""
