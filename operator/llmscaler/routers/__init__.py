"""Outside routers, one file each behind `base.RouterApi`."""

from llmscaler.api.router import RouterType
from llmscaler.routers.ascend import Ascend
from llmscaler.routers.base import RouterApi
from llmscaler.routers.sglang import Sglang

ROUTERS: dict[RouterType, RouterApi] = {"ascend": Ascend(), "sglang": Sglang()}
