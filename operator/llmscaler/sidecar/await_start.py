"""The sidecar's own preStop hook: returns once the sidecar listens.

The kubelet sends one SIGTERM, and a container's first process drops a signal that it has no handler
for yet. Deleted while it starts, a sidecar would keep its pod for the whole grace period.
"""

import socket
import time

from llmscaler.api.names import CONTROL_PORT

TIMEOUT_SECONDS = 60


def main() -> None:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", CONTROL_PORT)) == 0:
                return
        time.sleep(0.1)


if __name__ == "__main__":
    main()
