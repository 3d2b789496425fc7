"""Asks an engine to go on with a reply. The client sees none of it until it has been checked."""

from dataclasses import dataclass, field

from pydantic_core import from_json

from llmscaler.api.base import Json
from llmscaler.protocol.moving import events
from llmscaler.protocol.moving.seam import PARTIAL, MismatchError, Seam
from llmscaler.protocol.moving.transcript import MOST_HELD, UNREADABLE, Stream, Transcript
from llmscaler.sidecar.balancer.calls import Calls, RetryError
from llmscaler.sidecar.http.messages import HttpError
from llmscaler.sidecar.proxy.upstream import Upstream

# Decoded beside the held text: enough for the last events, also if each had many tokens.
CONTEXT_TOKENS = 256
# Asked for one by one, to reach the end of a character or of what looks like a stop string.
MOST_STEPS = 32


@dataclass
class Continuation:
    """Of one choice."""

    transcript: Transcript
    index: int
    calls: Calls
    # None if the reply has ended on the way.
    upstream: Upstream | None = None
    _events: list[bytes] = field(default_factory=list)
    _splitter: events.Splitter = field(default_factory=events.Splitter)

    def __post_init__(self) -> None:
        self._original, self._choice = self.transcript.original, self.transcript.choices[self.index]
        self._seam = Seam(self._original, self._choice)
        # Copies, as the transcript may be forgotten meanwhile.
        self._prompt, self._output = self.transcript.prompt[:], self._choice.ids[:]
        known = len(self._prompt) + len(self._output)
        self._decoded_from = max(known - CONTEXT_TOKENS - self._seam.held_characters, 0)

    async def prepare(self) -> None:
        """Changes nothing in the transcript, so the old stream can still go on instead."""
        try:
            text, unsent, ending = await self._settle(await self._decode([]))
            if unsent or ending:
                self._say(unsent, ending or {})
            if not ending:
                await self._open(text)
        except HttpError:
            raise RetryError("failed") from None
        except UNREADABLE:
            raise MismatchError("the engine's answer cannot be read") from None

    def commit(self) -> tuple[Stream, bytes]:
        """The new stream, and what the client gets at once."""
        self._choice.held.clear()
        stream = Stream(self.transcript, self.index, self._splitter)
        return stream, b"".join(map(stream.take, self._events))

    def close(self) -> None:
        if upstream := self.upstream:
            self.upstream = None
            self.calls.pool.give_back(upstream)

    async def _settle(self, text: str) -> tuple[str, str, Json | None]:
        """The text from which an engine can go on, its unsent end, and any reason not to."""
        seam, original = self._seam, self._original
        unsent = seam.unsent(text)
        sent = len(text) - len(unsent)
        for _ in range(MOST_STEPS):
            if len(self._output) == original.max_tokens:
                return text, unsent, _ending("length", None)
            if not seam.is_open(unsent):
                return text, unsent, None
            part, searched = await self._step(), len(unsent.rstrip(PARTIAL))
            if part["finish_reason"] == "stop":
                return text, unsent, _ending("stop", part.get("stop_reason"))
            text = await self._decode([])
            is_hidden = not (events.texts_of(part) or PARTIAL in unsent + text[-1:])
            if is_hidden and text[sent + searched :].strip():
                raise MismatchError("a token that is never shown follows the cut")
            unsent = seam.checked(text[sent:])
            if len(self._output) > original.min_tokens and (stop := seam.stop_in(unsent, searched)):
                return text, unsent[: stop[0]], _ending("stop", stop[1])
        raise MismatchError("it goes on looking like the start of a stop string")

    async def _step(self) -> Json:
        """Its text is dropped: from inside a character, vLLM sends the whole prompt as that."""
        found, _ = await self._ask(self._original.one_token(self._prompt, self._output, self.index))
        self.close()
        [data] = (each for each in found if each["choices"][0].get("token_ids"))
        part: Json = data["choices"][0]
        self._output.extend(part["token_ids"])
        silent = events.with_text(part, self._choice.text_field, "")
        silent |= {"finish_reason": None, "stop_reason": None}
        self._events.append(events.write(data | {"choices": [silent]}))
        return part

    async def _open(self, before: str) -> None:
        fields = self._original.continued(self._prompt, self._output, self.index)
        found, read = await self._ask(fields)
        self._events += read
        parts = [data["choices"][0] for data in found]
        ids = [token for part in parts for token in part.get("token_ids") or []]
        last = parts[-1]
        if last.get("finish_reason") == "stop" and not isinstance(last.get("stop_reason"), str):
            # The token that ends a reply is not shown.
            ids.pop()
        self._seam.check_opening(last, (await self._decode(ids))[len(before) :])

    async def _ask(self, fields: Json) -> tuple[list[Json], list[bytes]]:
        """The events up to the first that shows anything, and all that have been read."""
        self._splitter, found, read = events.Splitter(), list[Json](), list[bytes]()
        upstream = self.upstream = await self.calls.generate(fields)
        piece, upstream.peeked = upstream.peeked, b""
        while piece:
            read += (whole := self._splitter.feed(piece))
            for data in filter(None, map(events.parse, whole)):
                if "error" in data or events.tells_of_a_fault(data):
                    raise RetryError("failed")
                if not found and events.prompt_of(data) != [*self._prompt, *self._output]:
                    raise MismatchError("the engine did not take the tokens as its prompt")
                found.append(data)
                if _shows_anything(data["choices"][0]) or len(found) > MOST_HELD:
                    return found, read
            piece = await upstream.read()
        raise RetryError("failed")

    async def _decode(self, more: list[int]) -> str:
        tokens = [*(self._prompt + self._output)[self._decoded_from :], *more]
        return str(from_json(await self.calls.decode(tokens))["prompt"])

    def _say(self, text: str, ending: Json) -> None:
        part: Json = {"index": self.index, "logprobs": None, "finish_reason": None, "token_ids": []}
        part = events.with_text(part, self._choice.text_field, text) | ending
        self._events.append(events.write(self.transcript.envelope | {"choices": [part]}))


def _ending(finish_reason: str, stop_reason: str | int | None) -> Json:
    return {"finish_reason": finish_reason, "stop_reason": stop_reason}


def _shows_anything(part: Json) -> bool:
    return bool(events.texts_of(part) or events.calls_a_tool(part) or part.get("finish_reason"))
