"""Logging, tasks and HTTP, for every process."""
