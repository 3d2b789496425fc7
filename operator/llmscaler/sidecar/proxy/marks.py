"""The mark that a balancer puts on a request, and the sidecar's refusal of one."""

from dataclasses import dataclass
from http import HTTPStatus

from llmscaler.api.load import MARK_HEADER, REFUSED_HEADER
from llmscaler.sidecar.http.downstream import Downstream
from llmscaler.sidecar.http.messages import Request, Response
from llmscaler.sidecar.proxy.queue import FAILOVER_KEY

_MARK_KEY, _REFUSED_KEY = MARK_HEADER.lower().encode(), REFUSED_HEADER.lower().encode()


@dataclass(frozen=True, slots=True)
class Mark:
    # Empty if the balancer does not know it.
    uid: str
    flag: str = ""

    @property
    def headers(self) -> dict[str, str]:
        return {MARK_HEADER: f"{self.uid};{self.flag}"}


def mark_of(request: Request) -> Mark | None:
    """One that a paused engine has passed on was meant for that engine."""
    if _MARK_KEY not in request.values or FAILOVER_KEY in request.values:
        return None
    uid, _, flag = request.values[_MARK_KEY].decode("latin1").partition(";")
    return Mark(uid, flag)


def refuse(client: Downstream) -> None:
    client.answer(HTTPStatus.SERVICE_UNAVAILABLE, headers=[(REFUSED_HEADER.encode(), b"1")])


def is_refusal(response: Response) -> bool:
    return _REFUSED_KEY in response.values
