"""An admission webhook that keeps creations waiting, so that they are on the wire for a while."""

import asyncio
import base64
import secrets
import ssl
from contextlib import asynccontextmanager

from aiohttp import web

from e2e.cluster.api_server import free_port
from llmscaler.api.signing import Signer
from llmscaler.common.http_server import listening
from llmscaler.kube.kinds import Kind
from llmscaler.metrics_api import tls

WEBHOOKS = Kind("admissionregistration.k8s.io", "v1", "validatingwebhookconfigurations")


class Webhook:
    def __init__(self):
        self.waiting, self.in_force, self.admit = 0, False, asyncio.Event()

    async def review(self, request):
        asked = await request.json()
        if asked["request"]["dryRun"]:
            self.in_force = True
        else:
            self.waiting += 1
            try:
                await self.admit.wait()
            finally:
                self.waiting -= 1
        answer = {"uid": asked.pop("request")["uid"], "allowed": True}
        return web.json_response({**asked, "response": answer})


@asynccontextmanager
async def slow_webhook(kube, api):
    """Holds every pod and ConfigMap that is created in the test's namespace."""
    webhook, app, port = Webhook(), web.Application(), free_port()
    app.router.add_post("/", webhook.review)
    key = tls.key_from(Signer().derive("webhook"))
    certificate = tls.certificate(key, "localhost")
    context = tls.FrontProxy(key, certificate).context
    context.verify_mode = ssl.CERT_NONE
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"]}
    entry = {
        "name": "slow.example.com",
        "clientConfig": {
            "url": f"https://localhost:{port}/",
            "caBundle": base64.b64encode(certificate).decode(),
        },
        "rules": [{**rule, "resources": ["pods", "configmaps"]}],
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": api.namespace}},
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "timeoutSeconds": 30,
    }
    metadata = {"namespace": None, "name": f"slow-{secrets.token_hex(3)}"}
    async with listening(app, port, "127.0.0.1", context):
        made = await kube.create(WEBHOOKS, {"metadata": metadata, "webhooks": [entry]})
        try:
            while not webhook.in_force:
                await asyncio.to_thread(api.run, "create", "configmap", "a", "--dry-run=server")
            yield webhook
        finally:
            await kube.delete(WEBHOOKS, made)
