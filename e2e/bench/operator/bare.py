"""The floor: a process that lists and watches a fleet's objects, keeps them and does no more."""

import asyncio
import base64
import json
import ssl
import sys
from pathlib import Path
from typing import Any

import aiohttp

PATHS = (
    "/apis/llmscaler.dev/v1alpha1/namespaces/{}/llmdeployments",
    "/api/v1/namespaces/{}/pods",
    "/api/v1/namespaces/{}/services",
    "/apis/policy/v1/namespaces/{}/poddisruptionbudgets",
    "/api/v1/nodes",
)
Objects = dict[str, dict[str, Any]]


async def main(config: dict[str, Any], namespace: str, listed: Path) -> None:
    cluster, user = config["clusters"][0]["cluster"], config["users"][0]["user"]
    authority = base64.b64decode(cluster["certificate-authority-data"]).decode()
    objects: Objects = {}
    async with aiohttp.ClientSession(
        cluster["server"],
        connector=aiohttp.TCPConnector(ssl=ssl.create_default_context(cadata=authority)),
        headers={"Authorization": f"Bearer {user['token']}"},
        timeout=aiohttp.ClientTimeout(),
        raise_for_status=True,
    ) as session:
        paths = [path.format(namespace) for path in PATHS]
        versions = {path: await _list(session, path, objects) for path in paths}
        await asyncio.to_thread(listed.touch)
        await asyncio.gather(*(_watch(session, path, versions[path], objects) for path in paths))


async def _list(session: aiohttp.ClientSession, path: str, objects: Objects) -> str:
    query = {"limit": "500"}
    while True:
        async with session.get(path, params=query) as reply:
            page = await reply.json()
        for body in page["items"]:
            _keep(body, objects)
        if not page["metadata"].get("continue"):
            return str(page["metadata"]["resourceVersion"])
        query["continue"] = page["metadata"]["continue"]


async def _watch(session: aiohttp.ClientSession, path: str, version: str, objects: Objects) -> None:
    async with session.get(path, params={"watch": "true", "resourceVersion": version}) as stream:
        async for line in stream.content:
            event = json.loads(line)
            _keep(event["object"], objects)
            if event["type"] == "DELETED":
                del objects[event["object"]["metadata"]["uid"]]


def _keep(body: dict[str, Any], objects: Objects) -> None:
    body["metadata"].pop("managedFields", None)
    objects[body["metadata"]["uid"]] = body


if __name__ == "__main__":
    kubeconfig, namespace, listed = sys.argv[1:]
    asyncio.run(main(json.loads(Path(kubeconfig).read_text()), namespace, Path(listed)))
