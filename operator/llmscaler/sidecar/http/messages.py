"""The heads of HTTP messages, and how a message is written."""

import json
from collections.abc import Collection, Iterable
from dataclasses import dataclass

Header = tuple[bytes, bytes]

CHUNKED: Header = (b"Transfer-Encoding", b"chunked")
# What Python spends on a header beyond its text.
HEADER_OVERHEAD_BYTES = 200
LAST_CHUNK = b"0\r\n\r\n"
WEBSOCKET: tuple[Header, ...] = ((b"Connection", b"Upgrade"), (b"Upgrade", b"websocket"))

# With the length among them, whatever frames a message is always of our own writing.
_HOP_BY_HOP = {
    b"connection",
    b"content-length",
    b"expect",
    b"keep-alive",
    b"proxy-authenticate",
    b"proxy-authorization",
    b"proxy-connection",
    b"te",
    b"trailer",
    b"transfer-encoding",
    b"upgrade",
}


class HttpError(Exception):
    """Ends an exchange. Its words go to the client and the log, so they never quote a message."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    @property
    def body(self) -> bytes:
        details = {"message": str(self), "type": "llmscaler", "param": None}
        return json.dumps({"error": details | {"code": int(self.status)}}).encode()


@dataclass(slots=True)
class Head:
    headers: list[Header]
    # By lower-case name, with the values of a repeated header joined.
    values: dict[bytes, bytes]
    # Of the body. None if only its end will tell.
    length: int | None
    keep_alive: bool
    # What follows is a WebSocket, or is meant to be.
    is_socket: bool

    def end_to_end(self, without: Collection[bytes] = ()) -> list[Header]:
        named = self.values.get(b"connection", b"").lower().replace(b",", b" ").split()
        dropped = _HOP_BY_HOP.union(named, without)
        return [header for header in self.headers if header[0].lower() not in dropped]


@dataclass(slots=True)
class Request(Head):
    method: bytes
    # As it was sent: neither decoded nor normalised.
    path: str
    # That path and the query.
    target: bytes
    is_http_1_0: bool

    @property
    def memory_bytes(self) -> int:
        """Its text is held up to three times: as parsed, by name, and as written to the engine."""
        text = len(self.target) + sum(len(name) + len(value) for name, value in self.headers)
        return 3 * text + HEADER_OVERHEAD_BYTES * len(self.headers)

    @property
    def bearer(self) -> bytes:
        return self.values.get(b"authorization", b"").partition(b" ")[2]

    @property
    def is_preflight(self) -> bool:
        """A browser's CORS check, which never carries a key.

        With a body it could be an inference, to a server that takes no notice of the method.
        """
        return (
            self.method == b"OPTIONS"
            and b"access-control-request-method" in self.values
            and self.length == 0
            and not self.is_socket
        )


@dataclass(slots=True)
class Response(Head):
    status: int

    @property
    def is_event_stream(self) -> bool:
        return self.values.get(b"content-type", b"").startswith(b"text/event-stream")


def head_bytes(first_line: bytes, headers: Iterable[Header]) -> bytes:
    return b"\r\n".join([first_line, *map(b": ".join, headers), b"\r\n"])


def content_length(length: int) -> Header:
    return b"Content-Length", b"%d" % length


def chunk(piece: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(piece), piece)
