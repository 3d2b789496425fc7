"""The custom metrics API, so that an HPA needs no Prometheus."""
