"""Continuing a streamed reply on another engine, from its token ids."""
