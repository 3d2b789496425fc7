"""The proxy in front of an engine. A request is a coroutine; a token is only a callback."""

from llmscaler.sidecar.proxy.proxy import Proxy, Role

__all__ = ["Proxy", "Role"]
