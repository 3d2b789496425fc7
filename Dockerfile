ARG BASE=python:3.12-slim
FROM ${BASE}

ENV PATH=/opt/venv/bin:$PATH PYTHONPATH=/app PYTHONUNBUFFERED=1

# Installing the project without its source brings the dependencies and the `llmscaler` command,
# in a layer that a change of source leaves alone. The root filesystem will be read-only, so all
# byte code is made now, that of the standard library too: the python images ship without it.
COPY pyproject.toml constraints.txt /tmp/project/
RUN mkdir /tmp/project/operator \
    && python3 -m venv --without-pip /opt/venv \
    && pip --python /opt/venv/bin/python install --no-cache-dir --no-compile \
        -c /tmp/project/constraints.txt /tmp/project \
    && python -m compileall -q -j 0 /opt/venv/lib \
        "$(python -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')" \
    && rm -r /tmp/project

COPY operator/llmscaler /app/llmscaler
RUN python -m compileall -q /app && chmod -R a+rX /app

USER 65532:65532
ENTRYPOINT ["llmscaler"]
