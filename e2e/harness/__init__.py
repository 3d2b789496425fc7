"""What the demo and the scenarios drive the cluster with, as a user would."""
