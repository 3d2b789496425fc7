# vLLM does not depend on Ray, so an elastic engine needs an image with it added.
FROM vllm/vllm-openai:v0.33.0
RUN pip install --no-cache-dir "ray[default]==2.61.0"
