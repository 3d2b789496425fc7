"""What is polled beside the loop: sidecars, Prometheus and routers."""
