from e2e.scenarios.conftest import figure, pytest_configure, pytest_terminal_summary, space

__all__ = ["figure", "pytest_configure", "pytest_terminal_summary", "space"]
