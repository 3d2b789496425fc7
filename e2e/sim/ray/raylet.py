"""A Ray node: runs the ranks that the head gives it on its own GPUs."""

import asyncio
import os

from e2e.sim.gpu.memory import visible_devices
from e2e.sim.link import Link, Message
from e2e.sim.processes import RankProcess
from e2e.sim.rank import RankSpec

# Ray's own setting, where the default is 60.
RECONNECT_SETTING = "RAY_gcs_rpc_server_reconnect_timeout_s"
RECONNECT_SECONDS = 10


class Raylet:
    def __init__(self, gcs: Link) -> None:
        self._gcs = gcs
        self._processes: dict[str, RankProcess] = {}

    async def run(self) -> None:
        """Serve until cancelled, or until the head has been gone for a while."""
        try:
            async for message in self._gcs:
                match message:
                    case {"start": group_id, "gpu_indexes": indexes, "spec": spec}:
                        self._start(group_id, indexes, spec)
                    case {"stop": group_id}:
                        self._processes[group_id].stop()
            await asyncio.sleep(float(os.environ.get(RECONNECT_SETTING, RECONNECT_SECONDS)))
            raise ConnectionError("the GCS is unreachable")
        finally:
            self._gcs.send(leaving=True)
            for process in self._processes.values():
                process.stop()
            await asyncio.gather(*(process.exited for process in self._processes.values()))

    def _start(self, group_id: str, indexes: list[int], spec: Message) -> None:
        devices = [device for i, device in enumerate(visible_devices()) if i in indexes]
        process = self._processes[group_id] = RankProcess(RankSpec(**spec), devices)
        self._gcs.send(started=group_id, pid=process.pid)
        process.exited.add_done_callback(lambda _: self._gcs.send(exited=group_id))
