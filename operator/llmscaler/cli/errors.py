"""How a command fails."""


class CommandError(Exception):
    """Printed as it is, with no traceback. The exit code is 1."""
