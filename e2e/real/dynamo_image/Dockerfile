# Real Dynamo and real Ray on CPU, for tests only. e2e/real/build.py adds model/, a tokenizer.
ARG BASE=python:3.11-slim-bookworm
FROM ${BASE}

COPY requirements.txt /opt/
RUN python3 -m venv /opt/venv \
    && /opt/venv/bin/pip install --no-cache-dir --no-deps --only-binary=:all: \
        --requirement /opt/requirements.txt
COPY model /model
COPY worker.py ranks.py /opt/
ENV PATH=/opt/venv/bin:/usr/local/bin:/usr/bin:/bin \
    HF_HUB_OFFLINE=1
