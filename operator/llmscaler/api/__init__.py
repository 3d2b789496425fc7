"""The resource, and what the parts say to each other."""
