"""The router alone, with nothing but folds."""

import pytest

from retold.conversations import router as module
from retold.conversations.additions import additions
from retold.conversations.router import Conversation, Router
from retold.model import events as e
from retold.model.blocks import Text
from retold.providers import PROVIDERS
from retold.session.fold import Fold


class Named(Conversation):
    def __init__(self, name):
        super().__init__(fold := Fold(), None)
        self.name, self.fold = name, fold


def places(router, *requests):
    """Where each request goes. Its answer is its last message in capitals."""
    names = []
    for n, texts in enumerate(requests):
        roles = ["user", "assistant"] * len(texts)
        messages = [{"role": r, "content": t} for r, t in zip(roles, texts, strict=False)]
        request = PROVIDERS["openai"].request({"model": "m", "messages": messages})
        found = router.place(request)
        answer = e.Responded(str(n), [Text(texts[-1].upper())], stop="end_turn", response_id=str(n))
        for event in [*additions(found.folding, request, str(n)), answer]:
            found.fold.feed(event)
        names.append(found.name)
    return names


@pytest.fixture
def new():
    names = iter("xyz")
    return lambda: Named(next(names))


REQUESTS = [["a"], ["b"], ["c"], ["a", "A", "more"], ["b", "B", "more"]]


def test_a_request_goes_to_the_conversation_whose_answer_it_carries(new):
    assert places(Router(new), *REQUESTS) == ["x", "y", "z", "x", "y"]


def test_a_conversation_at_rest_is_woken_by_its_answer(new, monkeypatch):
    monkeypatch.setattr(module, "AWAKE", 1)
    monkeypatch.setattr(module, "AWAKE_IN_MEMORY", 1)
    assert places(router := Router(new), *REQUESTS) == ["x", "y", "z", "x", "y"]
    assert [each.name for each in router.awake] == ["y"]


def test_a_main_conversation_takes_the_first_request_and_a_blocks_takes_all(new):
    assert places(Router(new, Named("main")), *REQUESTS) == ["main", "x", "y", "main", "x"]
    assert places(Router(new, Named("main"), block=True), *REQUESTS) == ["main"] * 5
