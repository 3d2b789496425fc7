"""A cluster made of Kubernetes' own programs, in private namespaces, with no Docker."""
