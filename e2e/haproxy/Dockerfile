# Debian's HAProxy, as a load balancer that targets pods. See e2e/harness/load_balancer.py.
ARG BASE=python:3.12-slim

FROM ${BASE}
RUN apt-get update && apt-get install --yes --no-install-recommends haproxy \
    && rm -r /var/lib/apt/lists
COPY haproxy.cfg /etc/haproxy/
ENTRYPOINT ["haproxy", "-db", "-f", "/etc/haproxy/haproxy.cfg"]
