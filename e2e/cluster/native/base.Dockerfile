# Stands in for python:3.12-slim where no image registry can be reached.
FROM scratch
ADD rootfs.tar /
# The host's authorities, so that pip reaches whatever the host's pip reaches.
COPY ca-bundle.crt /etc/ssl/host-ca-bundle.crt
ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin \
    LANG=C.UTF-8 \
    PIP_BREAK_SYSTEM_PACKAGES=1 \
    PIP_CERT=/etc/ssl/host-ca-bundle.crt
