"""A DRA driver for the class `sim-gpu`. It names devices as NVIDIA's does, by minor number."""

import asyncio
import json
import logging
import os
import ssl
from http import HTTPStatus
from pathlib import Path
from typing import Any

import aiohttp
import grpc

from e2e.sim.gpu.memory import DEFAULT_STATE_DIR, minor_number, state_dir

DRIVER, DEVICE_CLASS = "gpu.sim.llmscaler.dev", "sim-gpu"
API = "/apis/resource.k8s.io/v1"
ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
SOCKET = Path("/var/lib/kubelet/plugins_registry/sim-gpu.sock")
CDI_FOLDER = Path("/var/run/cdi")
# The kubelet removes a node's slices whenever it has lost the driver.
PUBLISH_SECONDS = 5

log = logging.getLogger("sim-gpu-dra")

messages: Any
services: Any
registration_messages: Any
registration_services: Any
messages, services = grpc.protos_and_services("e2e/sim/gpu/dra_plugin.proto")
registration_messages, registration_services = grpc.protos_and_services(
    "e2e/sim/gpu/plugin_registration.proto"
)


class Driver:
    def __init__(self, api: aiohttp.ClientSession, node: str, devices: list[str]) -> None:
        self._api = api
        self._node = node
        self._uuids = {f"gpu-{minor_number(each)}": each for each in devices}

    async def GetInfo(self, request: Any, context: Any) -> Any:  # noqa: N802
        return registration_messages.PluginInfo(
            type="DRAPlugin", name=DRIVER, endpoint=str(SOCKET), supported_versions=["v1.DRAPlugin"]
        )

    async def NotifyRegistrationStatus(self, request: Any, context: Any) -> Any:  # noqa: N802
        return registration_messages.Empty()

    async def NodePrepareResources(self, request: Any, context: Any) -> Any:  # noqa: N802
        claims = {each.uid: {"devices": await self._prepare(each)} for each in request.claims}
        return messages.Prepared(claims=claims)

    async def NodeUnprepareResources(self, request: Any, context: Any) -> Any:  # noqa: N802
        for each in request.claims:
            (CDI_FOLDER / f"{each.uid}.json").unlink(missing_ok=True)
        return messages.Unprepared(claims={each.uid: {} for each in request.claims})

    async def publish(self) -> None:
        selector = {"cel": {"expression": f'device.driver == "{DRIVER}"'}}
        await self._ensure("deviceclasses", DEVICE_CLASS, {"selectors": [selector]})
        devices = [
            {"name": name, "attributes": {"uuid": {"string": uuid}}}
            for name, uuid in self._uuids.items()
        ]
        pool = {"name": self._node, "generation": 1, "resourceSliceCount": 1}
        spec = {"driver": DRIVER, "nodeName": self._node, "pool": pool, "devices": devices}
        await self._ensure("resourceslices", f"{self._node}-sim-gpu", spec)

    async def call(self, method: str, path: str, body: object = None) -> Any:
        """None if it does not exist."""
        headers = {"Authorization": f"Bearer {(ACCOUNT / 'token').read_text()}"}
        async with self._api.request(method, path, json=body, headers=headers) as reply:
            if reply.status in (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT):
                return None
            reply.raise_for_status()
            return await reply.json()

    async def _ensure(self, plural: str, name: str, spec: object) -> None:
        if not await self.call("GET", f"{API}/{plural}/{name}"):
            await self.call("POST", f"{API}/{plural}", {"metadata": {"name": name}, "spec": spec})

    async def _prepare(self, claim: Any) -> list[dict[str, object]]:
        path = f"{API}/namespaces/{claim.namespace}/resourceclaims/{claim.name}"
        status = (await self.call("GET", path))["status"]
        results = status["allocation"]["devices"]["results"]
        ours = [each for each in results if each["driver"] == DRIVER]
        visible = ",".join(self._uuids[each["device"]] for each in ours)
        paths = {"hostPath": str(state_dir()), "containerPath": str(DEFAULT_STATE_DIR)}
        edits = {
            "env": [f"NVIDIA_VISIBLE_DEVICES={visible}"],
            "mounts": [{**paths, "options": ["rbind", "rw"]}],
        }
        users = [await self._users(claim, each["name"]) for each in status["reservedFor"]]
        spec = {
            "cdiVersion": "0.6.0",
            "kind": f"{DRIVER}/claim",
            "annotations": {"containers": " ".join(users)},
            "devices": [{"name": claim.uid, "containerEdits": edits}],
        }
        (draft := CDI_FOLDER / f"{claim.uid}.draft").write_text(json.dumps(spec))
        draft.replace(draft.with_suffix(".json"))
        return [
            {
                "request_names": [each["request"].partition("/")[0]],
                "pool_name": each["pool"],
                "device_name": each["device"],
                "cdi_device_ids": [f"{DRIVER}/claim={claim.uid}"],
            }
            for each in ours
        ]

    async def _users(self, claim: Any, pod_name: str) -> str:
        """The containers that name it, for e2e/cluster/native/cdi.py."""
        pod = await self.call("GET", f"/api/v1/namespaces/{claim.namespace}/pods/{pod_name}")
        entries = pod["spec"]["resourceClaims"] + pod["status"].get("resourceClaimStatuses", [])
        names = {each["name"] for each in entries if each.get("resourceClaimName") == claim.name}
        return " ".join(
            f"{claim.namespace}/{pod_name}/{container['name']}"
            for container in pod["spec"]["containers"]
            if any(each["name"] in names for each in container["resources"].get("claims", []))
        )


async def serve(node: str, devices: list[str]) -> None:
    """Returns at once in a cluster that has no DRA."""
    url = "https://{KUBERNETES_SERVICE_HOST}:{KUBERNETES_SERVICE_PORT}".format_map(os.environ)
    connector = aiohttp.TCPConnector(ssl=ssl.create_default_context(cafile=ACCOUNT / "ca.crt"))
    async with aiohttp.ClientSession(url, connector=connector) as api:
        driver, server = Driver(api, node, devices), grpc.aio.server()
        if not await driver.call("GET", API):
            return
        services.add_DRAPluginServicer_to_server(driver, server)
        registration_services.add_RegistrationServicer_to_server(driver, server)
        server.add_insecure_port(f"unix:{SOCKET}")
        await server.start()
        while True:
            try:
                await driver.publish()
            except (aiohttp.ClientError, TimeoutError) as error:
                log.warning("cannot publish the devices: %s", error)
            await asyncio.sleep(PUBLISH_SECONDS)
