"""`llmscaler doctor`: whether this cluster is fit for llmscaler. It only reads."""
