"""Simulated GPUs, vLLM and Ray. See docs/development/testing.md.

Each rank is a process that takes 92% of its GPUs and gives each request 20 tokens a second;
` r2t7` is token 7 from rank 2. Every model counts as MoE. Only the flags in engine/flags.py and
ray/cli.py are accepted. Each node has 16 GPUs of 80 GiB, and in /run/sim-gpu/lib a stand-in
libnvidia-ml.so.1 that reads /run/sim-gpu or SIM_GPU_DIR.

SIM_STEP_SECONDS_PER_TOKEN and the settings beside it give a rank real costs instead: chunked
prefill, a step that slows with the batch, a KV limit and a prefix cache.

These faults of vLLM and Ray are reproduced on purpose:

- After SIGTERM, open responses freeze until their clients leave.
- After SIGKILL, ranks keep their memory, except on Ray.
- If a rank dies without Ray, or its Ray node is lost, streams end with an error event and the
  server exits with 0.
- If a rank freezes, or dies on Ray, requests hang and /health stays 200.
- The gauges miss a request that is in prefill.
- While a resize commits, all but /health and /is_scaling_elastic_ep answer 503.
- A scale-down aborts requests on the highest ranks, and answers 200 before their memory is free.
- A scale-up resets the counters. With too few GPUs it fails after 300 s, and every later resize
  fails at once. If a new rank dies, the others exit after 300 s.
- A killed Ray node stays ALIVE for 5 s. Workers exit 10 s after losing the head (real Ray: 60 s).
"""
