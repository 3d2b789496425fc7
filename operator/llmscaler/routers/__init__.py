"""Outside routers, one file each behind `base.RouterApi`."""

from llmscaler.api.router import RouterType
from llmscaler.routers.base import RouterApi

ROUTERS: dict[RouterType, RouterApi] = {}
