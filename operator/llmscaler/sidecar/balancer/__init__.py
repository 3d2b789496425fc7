"""The balancer, which is also the activator: one queue before all of a deployment's engines."""
