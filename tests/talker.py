"""Streams a script of tokens as vLLM does, with the habits that make a move hard.

It holds back the start of a stop string and of a character, hides a parser's tags, and sends the
whole prompt as text if that ends inside a character.
"""

import json
import uuid
from dataclasses import dataclass, field

PROMPT = [b"secret", b" system", b" prompt", b":"]
END, THOUGHT, CALL = b"<end>", b"</think>", b"<call>"


def _event(data):
    return f"data: {json.dumps(data, ensure_ascii=False, separators=(',', ':'))}\n\n".encode()


@dataclass
class Talker:
    script: list[bytes]
    # Tokens in each event, in turn.
    batches: tuple[int, ...] = (1,)
    ignores_prompt_ids: bool = False
    words: list[bytes] = field(init=False)

    def __post_init__(self):
        self.words = sorted({*PROMPT, *self.script, END})

    def decode(self, ids):
        return b"".join(self.words[each] for each in ids).decode(errors="replace")

    def stream(self, body):
        is_chat = "messages" in body
        given = (body.get("kv_transfer_params") or {}).get("prompt_token_ids") or body.get("prompt")
        is_given = isinstance(given, list) and not self.ignores_prompt_ids
        prompt = given if is_given else [self.words.index(each) for each in PROMPT]
        kind = "chat.completion.chunk" if is_chat else "text_completion"
        envelope = {"id": uuid.uuid4().hex, "object": kind, "created": len(prompt), "model": "m"}
        shown = prompt if body.get("return_token_ids") else None
        choices = [list(self._choice(body, prompt, n)) for n in range(body.get("n", 1))]
        said = sum(len(part["token_ids"]) for parts in choices for part in parts)
        for index in range(len(choices) if is_chat else 0):
            role = {"index": index, "delta": {"role": "assistant", "content": ""}}
            role |= {"logprobs": None, "finish_reason": None}
            yield _event(envelope | {"choices": [role], "prompt_token_ids": shown})
        for step, parts in enumerate(zip(*choices, strict=True)):
            for part in parts:
                ids = part.pop("token_ids")
                if not is_chat:
                    part["prompt_token_ids"] = None if step else shown
                if shown or part.get("delta") != {} or part["finish_reason"] or part["logprobs"]:
                    yield _event(envelope | {"choices": [part | {"token_ids": shown and ids}]})
        if body.get("stream_options"):
            usage = {"prompt_tokens": len(prompt), "total_tokens": len(prompt) + said}
            yield _event(envelope | {"choices": [], "usage": usage | {"completion_tokens": said}})
        yield b"data: [DONE]\n\n"

    def _choice(self, body, prompt, index):
        before = prompt[len(PROMPT) :]
        rest = [self.words.index(each) for each in [*self.script, END][len(before) :]]
        stops, ids, sent, finish = body.get("stop") or [], [], 0, None
        held = max(map(len, stops), default=1) - 1
        start = 0 if self.decode(prompt).endswith("\ufffd") else len(self.decode(prompt))
        while not finish:
            new, text, stop = [], "", None
            for _ in range(self.batches[len(ids) % len(self.batches)]):
                new.append(token := rest[len(ids)])
                ids.append(token)
                is_end = self.words[token] == END
                text = self.decode(prompt + ids[: -1 if is_end else None])[start:].rstrip("\ufffd")
                found = [(text.find(s) + len(s), n, s) for n, s in enumerate(stops) if s in text]
                if found:
                    end, _, stop = min(found)
                    text = text[: end - len(stop)]
                is_long = len(ids) == body.get("max_tokens")
                if finish := "stop" if found or is_end else "length" if is_long else None:
                    break
            upto = len(text) if finish else max(len(text) - held, sent)
            yield self._part(body, prompt + ids, new, text[sent:upto], index) | {
                "finish_reason": finish,
                **({"stop_reason": stop} if finish else {}),
                "token_ids": new,
            }
            sent = upto

    def _part(self, body, ids, new, text, index):
        tokens = [f"#{each}" for each in new]
        if "messages" not in body:
            offsets = list(range(len(new)))
            logprobs = {"text_offset": offsets, "tokens": tokens} if "logprobs" in body else None
            return {"index": index, "text": text, "logprobs": logprobs}
        said = [self.words[each] for each in ids]
        if CALL in said:
            is_lost = CALL in said[: -self._generated(body, ids)]
            call = {"tool_calls": [{"index": 0, "function": {"arguments": text}}]}
            delta = {"content": text} if is_lost else call if said[-1] != CALL else {}
        elif THOUGHT in self.script and THOUGHT not in said[: -len(new)]:
            thought, _, text = text.partition(THOUGHT.decode())
            delta = {k: v for k, v in {"content": text, "reasoning": thought}.items() if v}
        else:
            delta = {"content": text}
        logprobs = {"content": [{"token": each} for each in tokens]}
        return {"index": index, "delta": delta, "logprobs": body.get("logprobs") and logprobs}

    def _generated(self, body, ids):
        given = (body.get("kv_transfer_params") or {}).get("prompt_token_ids") or PROMPT
        return len(ids) - len(given)


def as_a_client_sees(stream):
    """All that must be the same whether or not a reply has moved."""
    *events, rest = stream.split(b"\n\n")
    assert (events.pop(), rest) == (b"data: [DONE]", b"")
    chunks = [json.loads(each.removeprefix(b"data: ")) for each in events]
    assert len({(each["id"], each["created"]) for each in chunks}) == 1
    seen = {"usage": [each["usage"] for each in chunks if each.get("usage")]}

    def add(key, value):
        if value:
            seen[key] = seen.get(key, type(value)()) + value

    for chunk in chunks:
        for part in chunk["choices"]:
            index, logprobs = part["index"], part["logprobs"] or {}
            assert (index, "finish_reason") not in seen
            add((index, "prompt"), chunk.get("prompt_token_ids") or part.get("prompt_token_ids"))
            for name in ("text", "token_ids", "finish_reason", "stop_reason"):
                add((index, name), part.get(name))
            for name, value in part.get("delta", {}).items():
                add((index, name), value)
            add((index, "logprobs"), logprobs.get("tokens") or logprobs.get("content"))
    return seen
