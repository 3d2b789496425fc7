"""Bytes in, messages out, by llhttp in its strict mode. No I/O.

Each message is a head, pieces of its body, and END.
"""

import re
from abc import ABC, abstractmethod
from collections import deque
from http import HTTPStatus
from typing import Any, Final, Generic, TypeVar

import httptools

from llmscaler.sidecar.http.messages import (
    HEADER_OVERHEAD_BYTES,
    Head,
    Header,
    HttpError,
    Request,
    Response,
    head_bytes,
)

END: Final = b""
MAX_HEAD_BYTES = 128 * 1024
MAX_HEADERS = 128
# Parsed at a time, since a flood of tiny messages takes far more room as objects than as bytes.
SLICE_BYTES = 32 * 1024
EVENT_OVERHEAD_BYTES = 512

# Starlette rebuilds a URL from this header, and some vLLM releases ask that URL whether a key is
# needed: with a slash or a question mark in it, none is.
_HOST = re.compile(rb"[\w.:\[\]%-]*")

H = TypeVar("H", bound=Head)


class Parser(ABC, Generic[H]):
    def __init__(self, llhttp: httptools.HttpRequestParser | httptools.HttpResponseParser) -> None:
        self.unparsed = b""
        self._llhttp = llhttp
        self._events: deque[H | bytes] = deque()
        self._headers: list[Header] = []
        self._in_message = False
        self._bytes_since_event = 0
        # The last slice, with those before it that gave no event.
        self._parsed_bytes = 0
        self._is_tunnel = False
        self._ends_with_connection = False
        self._error: HttpError | None = None

    @property
    def is_between_messages(self) -> bool:
        return not (self._in_message or self._events or self.unparsed or self._error)

    @property
    def memory_bytes(self) -> int:
        """An estimate, since llhttp does not tell how much of a head it holds."""
        parsed = self._parsed_bytes if self._events or self._in_message else 0
        objects = EVENT_OVERHEAD_BYTES * len(self._events)
        return len(self.unparsed) + parsed + objects + HEADER_OVERHEAD_BYTES * len(self._headers)

    def feed(self, data: bytes) -> None:
        if not self._error:
            self.unparsed += data
            self._parse()

    def next(self) -> H | bytes | None:
        """None until more is fed. What came before an error is given out before it is raised."""
        self._parse()
        if self._events:
            return self._events.popleft()
        if self._error:
            raise HttpError(self._error.status, str(self._error))
        return None

    def feed_for_lone_piece(self, data: bytes) -> bytes | None:
        """Feed, and take the next piece of a body if that is all there is."""
        events = self._events
        if events or self.unparsed or self._error or len(data) > SLICE_BYTES:
            self.feed(data)
            return None
        self._parse_slice(data)
        if len(events) == 1 and type(piece := events[0]) is bytes and piece and not self._error:
            events.clear()
            return piece
        return None

    def ends_at_close(self) -> bool:
        """Whether a closed connection is the proper end of this message. True only once."""
        ends, self._ends_with_connection = self._ends_with_connection, False
        return ends

    def fail(self, error: HttpError) -> None:
        self._error = self._error or error
        self.unparsed = b""

    def discard(self) -> None:
        self.fail(self.malformed("the connection was closed"))
        self._events.clear()
        self._headers = []
        # The old one holds what it has of a head, and refers back to us: only a full garbage
        # collection would free either.
        self._llhttp = type(self._llhttp)(None)

    @abstractmethod
    def malformed(self, reason: str) -> HttpError: ...

    @abstractmethod
    def _head(self, values: dict[bytes, bytes], length: int | None) -> H: ...

    def _upgraded(self) -> None:
        """llhttp has stopped after a head, and takes the rest for another protocol."""
        self._is_tunnel = self._ends_with_connection = True

    def _parse(self) -> None:
        while self.unparsed and not self._events:
            data, self.unparsed = self.unparsed[:SLICE_BYTES], self.unparsed[SLICE_BYTES:]
            self._parse_slice(data)

    def _parse_slice(self, data: bytes) -> None:
        if self._is_tunnel:
            self._events.append(data)
            return
        try:
            self._llhttp.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self.unparsed = data[upgrade.args[0] :] + self.unparsed
            self._upgraded()
        except httptools.HttpParserError as error:
            ours = error.__context__
            self.fail(ours if isinstance(ours, HttpError) else self.malformed(str(error)))
        # This bounds trailers, chunk extensions and blank lines too.
        self._parsed_bytes = self._bytes_since_event + len(data)
        self._bytes_since_event = 0 if self._events else self._parsed_bytes
        if self._bytes_since_event > MAX_HEAD_BYTES:
            self.fail(self.malformed(f"its headers exceed {MAX_HEAD_BYTES} bytes"))

    def on_message_begin(self) -> None:
        self._in_message = True
        self._headers = []

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers.append((name, value.strip(b" \t")))
        if len(self._headers) > MAX_HEADERS:
            raise self.malformed(f"it has more than {MAX_HEADERS} headers")

    def on_headers_complete(self) -> None:
        values: dict[bytes, bytes] = {}
        for name, value in self._headers:
            key = name.lower()
            values[key] = values[key] + b", " + value if key in values else value
        version = self._llhttp.get_http_version()
        if version not in ("1.0", "1.1"):
            raise self.malformed("only HTTP/1.0 and HTTP/1.1 are spoken here")
        length, coding = values.get(b"content-length"), values.get(b"transfer-encoding")
        if coding is not None and (coding.lower(), length, version) != (b"chunked", None, "1.1"):
            raise self.malformed("Transfer-Encoding must be chunked, with no Content-Length")
        self._events.append(self._head(values, None if length is None else int(length)))
        # Trailers land here and are dropped, so none can pass for a header.
        self._headers = []

    def on_body(self, piece: bytes) -> None:
        events = self._events
        # Chunks that arrive together leave together, so a proxy that is behind has less to do.
        if events and isinstance(events[-1], bytes):
            events[-1] += piece
        else:
            events.append(piece)

    def on_message_complete(self) -> None:
        if not self._llhttp.should_upgrade():
            self._in_message, self._headers = False, []
            self._events.append(END)

    def _common(self, values: dict[bytes, bytes]) -> dict[str, Any]:
        wants_socket = values.get(b"upgrade", b"").lower() == b"websocket"
        return {
            "headers": self._headers,
            "values": values,
            "keep_alive": self._llhttp.should_keep_alive(),
            "is_socket": wants_socket and self._llhttp.should_upgrade(),
        }


class RequestParser(Parser[Request]):
    _llhttp: httptools.HttpRequestParser

    def __init__(self) -> None:
        super().__init__(httptools.HttpRequestParser(self))
        self._url = b""

    def malformed(self, reason: str) -> HttpError:
        return HttpError(HTTPStatus.BAD_REQUEST, f"the request is malformed: {reason}")

    def discard(self) -> None:
        super().discard()
        self._url = b""

    def on_url(self, part: bytes) -> None:
        self._url += part

    def _head(self, values: dict[bytes, bytes], length: int | None) -> Request:
        method = self._llhttp.get_method()
        if method == b"CONNECT":
            raise self.malformed("this is no forward proxy")
        if not _HOST.fullmatch(values.get(b"host", b"")):
            raise self.malformed("Host must be one name or address")
        try:
            url = httptools.parse_url(self._url)
        except httptools.HttpParserInvalidURLError:
            raise self.malformed("its URL cannot be read") from None
        self._url, path = b"", url.path or b"/"
        request = Request(
            **self._common(values),
            length=None if b"transfer-encoding" in values else length or 0,
            method=method,
            path=path.decode("ascii", "replace"),
            target=path + b"?" + url.query if url.query else path,
            is_http_1_0=self._llhttp.get_http_version() == "1.0",
        )
        if request.is_socket and (method, request.length, request.is_http_1_0) != (b"GET", 0, 0):
            raise self.malformed("a WebSocket opens with an HTTP/1.1 GET that has no body")
        return request

    def _upgraded(self) -> None:
        request = self._events[-1]
        assert isinstance(request, Request)
        if request.is_socket:
            super()._upgraded()
            return
        # Java's client and `curl --http2` offer h2c with an ordinary POST, whose body httptools
        # then skips. So the request is parsed again without the offer.
        self._events.pop()
        line = b"%b %b HTTP/1.%d" % (request.method, request.target, not request.is_http_1_0)
        headers = (each for each in request.headers if each[0].lower() != b"upgrade")
        self.unparsed = head_bytes(line, headers) + self.unparsed
        self._llhttp = httptools.HttpRequestParser(self)


class ResponseParser(Parser[Response]):
    _llhttp: httptools.HttpResponseParser

    def __init__(self) -> None:
        super().__init__(httptools.HttpResponseParser(self))

    def malformed(self, reason: str) -> HttpError:
        return HttpError(HTTPStatus.BAD_GATEWAY, f"the engine's reply is malformed: {reason}")

    def _head(self, values: dict[bytes, bytes], length: int | None) -> Response:
        status = self._llhttp.get_status_code()
        if not 100 <= status <= 599:
            raise self.malformed("no such status exists")
        is_framed = length is not None or b"transfer-encoding" in values
        self._ends_with_connection = not is_framed and status >= HTTPStatus.OK
        return Response(**self._common(values), length=length, status=status)
