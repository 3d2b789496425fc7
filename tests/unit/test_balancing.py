from collections import Counter

import pytest

from llmscaler.api.load import LoadReport
from llmscaler.protocol.affinity import Conversations
from llmscaler.protocol.balancing import Candidate, choose, home_of

KEYS = [b"%d" % number for number in range(4000)]


def engine(uid, **report):
    candidate = Candidate(uid)
    candidate.update(LoadReport(**report))
    return candidate


def chat(*texts, system="You are terse."):
    roles = ("user", "assistant") * len(texts)
    turns = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    return {"messages": [{"role": "system", "content": system}, *turns]}


def test_many_short_replies_weigh_less_than_one_long_prefill():
    decoding = engine("a", requests=10, context_bytes=5000)
    prefilling = engine("b", requests=1, prefill_bytes=40_000, context_bytes=40_000)
    assert choose([prefilling, decoding], [], None) is decoding


def test_work_is_shared_over_an_engines_ranks():
    small, large = engine("a", requests=3), engine("b", requests=8, ranks=4)
    assert choose([small, large], [], None) is large


def test_a_new_engine_takes_its_share_of_conversations_and_no_other_moves():
    four = [engine(uid) for uid in "abcd"]
    five = [engine("e"), *reversed(four)]
    moves = Counter(
        after.uid for key in KEYS if (after := home_of(key, five)) is not home_of(key, four)
    )
    assert moves == {"e": pytest.approx(len(KEYS) / 5, rel=0.1)}


def test_an_engine_with_more_ranks_is_home_to_more():
    engines = [engine("a"), engine("b", ranks=3)]
    homes = Counter(home_of(key, engines).uid for key in KEYS)
    assert homes["b"] == pytest.approx(0.75 * len(KEYS), rel=0.05)


def test_a_conversation_stays_until_its_engine_is_further_behind_than_its_prefix_is_long():
    affinity = Conversations().affinity_of(chat("x" * 20_000, "yes", "and?"))
    engines = [engine("a"), engine("b")]
    home = home_of(affinity.key, engines)
    home.update(LoadReport(prefill_bytes=15_000))
    assert choose(engines, [], affinity) is home
    home.update(LoadReport(prefill_bytes=30_000))
    assert choose(engines, [], affinity) is not home


@pytest.mark.parametrize("full", [{"queueing": True}, {"free_places": 0}])
def test_a_short_prefix_is_not_worth_a_wait_while_another_engine_is_idle(full):
    affinity = Conversations().affinity_of(chat("hello", "yes", "and?"))
    engines = [engine("a"), engine("b")]
    home = home_of(affinity.key, engines)
    [idle] = [each for each in engines if each is not home]
    home.update(LoadReport(requests=4))
    assert choose(engines, [], affinity) is home
    home.update(LoadReport(requests=4, **full))
    assert (choose([idle], [home], affinity), affinity.patience_seconds < 0.01) == (idle, True)


def test_every_turn_has_the_same_key_and_a_shared_system_prompt_makes_no_conversation():
    parts = [{"type": "text", "text": "one", "cache_control": {"type": "ephemeral"}}]
    turns = (chat("one"), chat(parts), chat("one", "a", "b"), chat("two"))
    keys = [Conversations().affinity_of(each).key for each in turns]
    assert keys[0] == keys[1] == keys[2] != keys[3]


def test_a_plain_prompt_is_worth_as_much_as_has_been_seen_of_it():
    conversations, text = Conversations(), "word " * 4000
    first, second = (conversations.affinity_of({"prompt": each}) for each in (text, text + "more"))
    assert (first.key, first.cached_bytes, second.cached_bytes) == (second.key, 0, 16_384)


def test_where_no_conversation_goes_on_first_turns_go_by_load_alone():
    conversations = Conversations()
    slacks = [conversations.affinity_of(chat(str(number))).slack_bytes for number in range(300)]
    assert slacks[-1] < 100 < 2000 < slacks[0]


@pytest.mark.parametrize("body", [None, [], {"messages": [1]}, {"input": "a"}, {"prompt": [1]}])
def test_any_other_body_has_no_affinity(body):
    assert Conversations().affinity_of(body) is None
