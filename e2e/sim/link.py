"""A stream of JSON lines between two of the simulator's processes."""

import asyncio
import json
from collections.abc import AsyncIterator
from typing import Any

Message = dict[str, Any]


class Link:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    def send(self, **message: Any) -> None:
        if not self._writer.is_closing():
            self._writer.write(json.dumps(message).encode() + b"\n")

    async def receive(self) -> Message:
        line = await self._reader.readline()
        if not line.endswith(b"\n"):
            raise ConnectionError("the other process has gone")
        message: Message = json.loads(line)
        return message

    async def __aiter__(self) -> AsyncIterator[Message]:
        try:
            while True:
                yield await self.receive()
        except ConnectionError:
            return

    def close(self) -> None:
        self._writer.close()
