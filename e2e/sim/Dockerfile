# Simulated GPUs with stand-in `vllm` and `ray` commands. See docs/development/testing.md.
ARG BASE=python:3.12-slim

FROM ${BASE} AS driver
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev
COPY gpu/nvml.c /
RUN gcc -shared -fPIC -Wall -Wl,-soname,libnvidia-ml.so.1 -o /libnvidia-ml.so.1 /nvml.c

FROM ${BASE}
COPY requirements.txt /opt/sim/
RUN python3 -m venv /opt/venv \
    && /opt/venv/bin/pip install --no-cache-dir --requirement /opt/sim/requirements.txt
ENV PATH=/opt/sim/e2e/sim/bin:/opt/venv/bin:/usr/local/bin:/usr/bin:/bin
COPY --from=driver /libnvidia-ml.so.1 /opt/sim/
COPY . /opt/sim/e2e/sim/
RUN /opt/venv/bin/python3 -m compileall -q /opt/sim/e2e \
    && cd /opt/sim && /opt/venv/bin/python3 -m e2e.sim.engine.profile /opt/vllm
# As in vLLM's own image.
ENTRYPOINT ["vllm", "serve"]
