"""Sources of evidence about what is on a GPU."""
