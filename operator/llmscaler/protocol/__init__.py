"""The rules that the planner and the sidecar both apply: a sidecar must work with no operator."""
