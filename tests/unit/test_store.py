from llmscaler.kube.store import Store


def body(name, version):
    return {"metadata": {"namespace": "ns", "name": name, "resourceVersion": str(version)}}


def test_a_late_watch_event_does_not_undo_our_own_write():
    store = Store()
    store.put(body("a", 10))
    store.put(body("a", 9))
    assert store.all() == [body("a", 10)]


def test_a_late_reply_does_not_bring_a_deleted_object_back():
    store = Store()
    store.remove(body("a", 11))
    store.put(body("a", 10))
    assert store.all() == []


def test_a_list_drops_a_missed_deletion_but_not_what_came_after_it():
    store, changes = Store(), []
    store.put(body("missed", 5))
    store.put(body("newer", 21))
    store.on_change = lambda old, new: changes.append((old, new))
    store.correct([], listed_at=20)
    store.put(body("missed", 6))
    assert store.all() == [body("newer", 21)]
    assert changes == [(body("missed", 5), None)]


def test_a_list_holds_no_second_copy_of_what_is_known_and_only_the_useful_part_of_the_rest():
    store = Store(trim=lambda each: each.pop("status", None))
    store.put(body("a", 10) | {"status": {}})
    assert store.all() == [body("a", 10)]
    assert store.compact(body("a", 10)) is store.get(("ns", "a"))
    assert store.compact(body("a", 11) | {"status": {}}) == body("a", 11)
