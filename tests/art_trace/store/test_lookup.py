from dataclasses import replace

from art_trace.store.lookup import find_response
from tests.art_trace.store.support import append, exchange, fold


def test_a_response_is_found_in_the_journal_and_in_the_database(store):
    first = exchange("a", response_id="first", prompt_token_ids=[1, 2], token_ids=[3])
    call = replace(first, id="call", response_id="second", params={"previous": "first"})
    append(store, first, call, replace(call, status="superseded"))
    for _ in range(2):
        assert find_response(store.path, "first") == first
        assert find_response(store.path, "second") == replace(call, status="superseded")
        assert find_response(store.path, "previous") is None
        assert find_response(store.path, "\ud800") is None
        fold(store)


def test_a_missing_store_has_no_responses(store):
    assert find_response(store.path, "r") is None
    assert not store.path.exists()
