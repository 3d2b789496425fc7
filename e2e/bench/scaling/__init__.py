"""GPU-hours at equal attainment on public traces, in the simulator: ours beside its peers."""
