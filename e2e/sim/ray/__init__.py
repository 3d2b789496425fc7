"""The stand-in `ray` command."""
