"""`llmscaler render`: does, with no cluster, what kubectl, the API server and the operator do."""
