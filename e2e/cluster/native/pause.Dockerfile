# Holds a pod's namespaces open. Debian's catatonit is statically linked.
FROM scratch
COPY catatonit /pause
ENTRYPOINT ["/pause", "-P"]
