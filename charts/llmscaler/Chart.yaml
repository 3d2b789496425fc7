apiVersion: v2
name: llmscaler
description: Scales LLM deployments without losing a request or handing on a dirty GPU
type: application
version: 0.1.0
appVersion: 0.1.0
# Native sidecars are on by default from 1.29.
kubeVersion: ">=1.29.0-0"
