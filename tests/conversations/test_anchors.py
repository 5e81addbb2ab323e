"""Which of several equal answers in the convo a request's answer is taken for."""

import pytest

from retold.conversations.matching import match
from retold.model.blocks import Text
from retold.model.events import Said
from retold.model.history import Message

SPEAKERS = ("user", "person"), ("assistant", "model")


@pytest.mark.parametrize(
    ("convo", "sent", "places"),
    [
        # After a summary, the answer that was kept is the latest.
        ("a OK b OK", "summary OK", [None, 3]),
        # A request that goes back in time has the earliest, as it was or reworded.
        ("again OK again OK", "again OK", [0, 1]),
        ("again one again two", "again three", [0, 1]),
    ],
)
def test_an_answer_that_fits_twice_is_matched_from_the_right_end(convo, sent, places):
    old = [
        Message(f"old{n}", *SPEAKERS[n % 2], [Text(text)]) for n, text in enumerate(convo.split())
    ]
    new = [Said(f"new{n}", [Text(text)], *SPEAKERS[n % 2]) for n, text in enumerate(sent.split())]
    assert [slot.place for slot in match(old, new, len(old))] == places
