"""A baseline's preStop hook, run in its pod: wait SECONDS, then until the engine looks idle."""

import sys
import time
from urllib.request import urlopen

GAUGES = (b"vllm:num_requests_running{", b"vllm:num_requests_waiting{")


def is_busy() -> bool:
    with urlopen("http://127.0.0.1:8000/metrics") as page:
        return any(float(line.split()[-1]) for line in page if line.startswith(GAUGES))


if __name__ == "__main__":
    time.sleep(float(sys.argv[1]))
    while is_busy():
        time.sleep(1)
