"""What is read from the API server, and kept current."""
