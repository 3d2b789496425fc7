"""A reply is cut at any byte, and goes on. No sockets: tests/sidecar/test_moves.py has those."""

import asyncio
import json
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llmscaler.api.spec import Revision
from llmscaler.engines.model_key import model_key
from llmscaler.protocol.moving.request import asking_for_ids, original_of
from llmscaler.protocol.moving.seam import MismatchError
from llmscaler.protocol.moving.transcript import Stream, Transcript
from llmscaler.sidecar.balancer.continuation import Continuation
from tests.talker import CALL, THOUGHT, Talker, as_a_client_sees

CHAT = {"messages": [{"role": "user", "content": "hi"}], "stream": True}
TEXT = {"prompt": "hi", "max_tokens": None, "stream": True}
SNOW, FACE = "\u96ea".encode(), "\U0001f600".encode()
WORDS = [[b"a"], [b"b"], [b" ab"], [b"\n"], [b'"'], [b"\\"], [SNOW], [SNOW[:2], SNOW[2:]]]
WORDS += [[b" " + FACE[:1], FACE[1:3], FACE[3:]], [b'"token_ids":[1]'], [b"\n\n"]]


class Calls:
    def __init__(self, talker):
        self.talker, self.pool = talker, SimpleNamespace(give_back=lambda _: None)

    async def generate(self, fields):
        events = iter(list(self.talker.stream(fields)))

        async def read():
            return next(events, b"")

        return SimpleNamespace(peeked=next(events), read=read, rest=events)

    async def decode(self, tokens):
        return json.dumps({"prompt": self.talker.decode(tokens)}).encode()


async def moved(talker, body, cuts, piece_bytes=10**6, successor=None):
    """Each cut is the share of its bytes after which a response breaks off."""
    original = original_of(body, is_chat="messages" in body)
    transcript, got = Transcript(original), b""
    sources = [(Stream(transcript), b"".join(talker.stream(original.again())))]
    for cut in [*cuts, None]:
        for stream, data in sources:
            data = data if cut is None else data[: int(len(data) * cut)]
            for start in range(0, len(data), piece_bytes):
                got += stream.feed(data[start : start + piece_bytes])
        if all(stream.is_whole for stream, _ in sources):
            break
        if not transcript.envelope:
            sources = [(Stream(transcript), b"".join(talker.stream(original.again())))]
            continue
        sources = []
        for index in transcript.open_choices:
            continuation = Continuation(transcript, index, Calls(successor or talker))
            await continuation.prepare()
            stream, opening = continuation.commit()
            got += opening
            if continuation.upstream:
                sources.append((stream, b"".join(continuation.upstream.rest)))
    return got + transcript.ending()


scripts = st.lists(st.sampled_from(WORDS), min_size=1, max_size=14).map(lambda w: sum(w, []))  # noqa: RUF017
cuts = st.lists(st.integers(0, 1000).map(lambda n: n / 1000), min_size=1, max_size=3)
batches = st.lists(st.integers(1, 3), min_size=1, max_size=3).map(tuple)
options = {
    "n": st.integers(1, 3),
    "max_tokens": st.integers(1, 20),
    "logprobs": st.just(True),
    "return_token_ids": st.just(True),
    "stream_options": st.just({"include_usage": True}),
}
stops = st.lists(st.sampled_from(["ab", "aa", "\n\n", "b ab\n", "\u96eaa"]), max_size=2)


@settings(max_examples=600, deadline=None, derandomize=True)
@given(
    scripts,
    batches,
    st.sampled_from([CHAT, TEXT]),
    st.fixed_dictionaries({}, optional=options | {"stop": stops}),
    cuts,
    st.sampled_from([1, 7, 300, 10**6]),
)
def test_a_reply_cut_at_any_byte_reads_the_same(script, batches, kind, fields, cuts, piece_bytes):
    talker, body = Talker(script, batches), kind | fields
    got = asyncio.run(moved(talker, body, cuts, piece_bytes))
    assert as_a_client_sees(got) == as_a_client_sees(b"".join(talker.stream(body)))


@settings(max_examples=200, deadline=None, derandomize=True)
@given(scripts, scripts, st.fixed_dictionaries({}, optional=options), cuts)
def test_so_does_one_that_thinks_first(thought, answer, fields, cuts):
    talker, body = Talker([*thought, THOUGHT, *answer]), CHAT | fields
    got, expected = asyncio.run(moved(talker, body, cuts)), b"".join(talker.stream(body))
    got, expected = as_a_client_sees(got), as_a_client_sees(expected)
    for usage in got["usage"]:
        usage.pop("completion_tokens_details", None)
    assert got == expected


def test_a_reply_that_stays_is_passed_on_byte_for_byte():
    talker = Talker([b"a", b'"', b"\n", SNOW, b"b", b"a"])
    for body in (CHAT, TEXT, CHAT | {"return_token_ids": True}):
        got = asyncio.run(moved(talker, body, []))
        expected = b"".join(talker.stream(body))
        ids = [json.loads(each[6 : each.index(b"\n")])["id"].encode() for each in (got, expected)]
        assert got.replace(*ids) == expected


def test_a_tool_call_can_be_continued_only_before_it_shows():
    talker, body = Talker([b"a", b"b", CALL, b"a", b"b"]), CHAT | {"tools": [{}]}
    transcript = Transcript(original := original_of(body, is_chat=True))
    stream, can_continue = Stream(transcript), []
    for event in list(talker.stream(original.again()))[:5]:
        stream.feed(event)
        can_continue.append((transcript.can_continue, len(transcript.choices[0].ids)))
    assert can_continue == [(True, 0), (True, 1), (True, 2), (True, 2), (False, 4)]


@pytest.mark.parametrize(
    ("successor", "cause"),
    [
        (Talker([b"a", b"b"] * 9, ignores_prompt_ids=True), "did not take the tokens"),
        (Talker([b"c", b"d"] * 9), "not the text that was sent"),
    ],
    ids=["ignores our field", "another tokenizer"],
)
def test_a_continuation_that_would_be_wrong_is_caught(successor, cause):
    with pytest.raises(MismatchError, match=cause):
        asyncio.run(moved(Talker([b"a", b"b"] * 9), CHAT, [0.5], successor=successor))


def test_a_parser_that_starts_afresh_is_caught():
    class Forgetful(Talker):
        def stream(self, body):
            return (e.replace(b'{"content":"', b'{"reasoning":"') for e in super().stream(body))

    script = [b"a", THOUGHT, *[b"b"] * 20]
    with pytest.raises(MismatchError, match="parser"):
        asyncio.run(moved(Talker(script), CHAT, [0.5], successor=Forgetful(script)))


@pytest.mark.parametrize(
    "fields",
    [
        {"stream": False},
        {"presence_penalty": 0.5},
        {"frequency_penalty": 1, "repetition_penalty": 1.1},
        {"response_format": {"type": "json_object"}},
        {"structured_outputs": {"regex": "a+"}},
        {"guided_json": {}},
        {"tool_choice": "required"},
        {"echo": True},
        {"include_reasoning": False},
        {"bad_words": ["a b"]},
        {"kv_transfer_params": {"do_remote_decode": True}},
        {"a_field_of_a_later_release": 1},
        {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
        {"messages": 3},
        {"n": 17},
        {"stop": [1]},
        {"max_tokens": "many"},
        {"logit_bias": {"1": "high"}},
    ],
    ids=str,
)
def test_what_cannot_be_continued_is_left_alone(fields):
    assert original_of(CHAT | {"presence_penalty": 0, "echo": None}, is_chat=True)
    assert original_of(CHAT | fields, is_chat=True) is None


def test_a_continuation_has_what_is_left_of_each_limit():
    body = {"prompt": "hi", "stream": True, "min_tokens": 5, "n": 2, "seed": 7}
    body |= {"frequency_penalty": 0.5, "logit_bias": {"8": 2}, "truncate_prompt_tokens": 1}
    assert original_of(body, is_chat=False).continued([1], [8, 9, 9], 1) == {
        "prompt": [1, 8, 9, 9],
        "stream": True,
        "max_tokens": 13,
        "min_tokens": 2,
        "seed": 8,
        "frequency_penalty": 0.5,
        "logit_bias": {"8": 1.5, "9": -1.0},
        "return_token_ids": True,
    }


def test_ids_are_asked_for_whatever_the_body_says_of_them():
    assert json.loads(asking_for_ids(b'{"return_token_ids": false}\r\n'))["return_token_ids"]


@pytest.mark.parametrize(
    ("model", "change", "is_same"),
    [
        ("org/a", {"engine": {"args": ["--max-num-seqs", "8"], "image": "newer"}}, True),
        ("org/a", {"podTemplate": {"spec": {"volumes": [{"name": "tmp"}]}}}, True),
        ("org/a", {"model": "org/b"}, False),
        ("org/a", {"engine": {"args": ["--revision", "abc"]}}, False),
        ("org/a", {"engine": {"args": ["--reasoning_parser=qwen3"]}}, False),
        ("org/a", {"podTemplate": {"spec": {"containers": [{"args": ["--tokenizer=b"]}]}}}, False),
        ("/weights", {"engine": {"image": "newer"}}, False),
        ("/weights", {"podTemplate": {"spec": {"volumes": [{"name": "v2"}]}}}, False),
    ],
)
def test_a_rollout_moves_replies_unless_it_may_change_the_model(model, change, is_same):
    before, after = (Revision.model_validate({"model": model} | each) for each in ({}, change))
    assert (model_key(before) == model_key(after)) == is_same
