"""The test bed: real clusters, simulated GPUs and engines, scenarios."""
