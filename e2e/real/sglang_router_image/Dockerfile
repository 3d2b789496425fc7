# The real SGLang router, for tests only.
ARG BASE=python:3.12-slim
FROM ${BASE}
COPY requirements.txt /opt/pins/
RUN python3 -m venv /opt/venv \
    && /opt/venv/bin/pip install --no-cache-dir --no-deps --requirement /opt/pins/requirements.txt
ENV PATH=/opt/venv/bin:/usr/local/bin:/usr/bin:/bin
