"""What is known of a deployment and its pods, for the planner, the controller and the CLI."""
