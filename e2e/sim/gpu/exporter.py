"""A stand-in dcgm-exporter: memory is up to 30 s old, and owners are looked up at each scrape."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from e2e.sim.gpu.memory import state_dir, used_mib

PORT = 9400
REFRESH_SECONDS = 30
POD_LOGS = Path("/var/log/pods")
CHECKPOINT = Path("/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint")


def owners() -> dict[str, str]:
    """The owner labels of each device, from the kubelet's own records."""
    pods = {folder.name.split("_")[2]: folder.name.split("_")[:2] for folder in POD_LOGS.iterdir()}
    return {
        device: ',container="{}",namespace="{}",pod="{}"'.format(entry["ContainerName"], *pod)
        for entry in json.loads(CHECKPOINT.read_text())["Data"]["PodDeviceEntries"] or []
        if (pod := pods.get(entry["PodUID"]))
        for devices in entry["DeviceIDs"].values()
        for device in devices
    }


def serve(node: str) -> None:
    devices = sorted(folder.name for folder in (state_dir() / "devices").iterdir())
    cached: dict[str, int] = {}

    class Page(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            owner = owners()
            lines = ["# TYPE DCGM_FI_DEV_FB_USED gauge\n"] + [
                f'DCGM_FI_DEV_FB_USED{{gpu="{index}",UUID="{device}",device="nvidia{index}",'
                f'Hostname="{node}"{owner.get(device, "")}}} {cached[device]}\n'
                for index, device in enumerate(devices)
                if device in cached
            ]
            self.send_response(200)
            self.end_headers()
            self.wfile.write("".join(lines).encode())

    threading.Thread(target=HTTPServer(("", PORT), Page).serve_forever, daemon=True).start()
    while True:
        cached.update({device: used_mib(device) for device in devices})
        time.sleep(REFRESH_SECONDS)
