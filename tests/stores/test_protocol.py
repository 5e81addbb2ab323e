"""What every store must do. To put another through it, add it to the `store` fixture."""

import asyncio
from contextlib import aclosing, closing

import httpx2
import pytest
from browser import PATIENCE, serving
from memory_store import MemoryStore
from mock_provider import Reply
from openai import OpenAI
from streams import KEY, bearer, subscribed, up_to

import retold
from retold.formats.log import line_of
from retold.stores import BadName
from retold.stores.follower import Follower


@pytest.fixture(params=["folder", "memory"])
def store(request, tmp_path):
    return retold.open_store(tmp_path / "logs" if request.param == "folder" else MemoryStore())


def answer(store, name, prompt="Hi"):
    with retold.record(name, store=store) as rec:
        rec.user(prompt)
        rec.text("Hello")
        return rec.run_id


def unfinished():
    """The events of a run that has not ended."""
    events = []
    rec = retold.Recorder(events.append)
    rec.user("Hi")
    rec.text("Hel")
    return events


def write(writer, events):
    for event in events:
        writer.write(event)
    writer.commit()


def test_lines_come_back_as_written_from_any_cursor(store):
    log, events = store.log("a"), unfinished()
    nothing = log.read()
    assert (nothing.whole, nothing.live, nothing.replaced, store.list()) == ([], False, False, {})
    with closing(log.append()) as writer:
        write(writer, events[:2])
        first = log.read(nothing.cursor)
        write(writer, events[2:])
        assert log.changed(first.cursor)
        second = log.read(first.cursor)
    assert (first.whole, first.live) == (list(map(line_of, events[:2])), True)
    assert second.whole == log.read(first.cursor).whole == list(map(line_of, events[2:]))
    last = store.log("a").read(second.cursor)
    assert (last.whole, last.cursor, last.live, last.replaced) == ([], second.cursor, False, False)


def test_a_log_is_a_value(store):
    assert len({store.log("a"), store.log("a"), store.log("b")}) == 2


def test_a_listing_tells_which_logs_have_changed(store):
    answer(store, "a"), answer(store, "b")
    before = store.list()
    answer(store, "a")
    after = store.list()
    assert {name: after[name] != stamp for name, stamp in before.items()} == {"a": True, "b": False}


def test_a_log_has_one_writer_and_is_not_deleted_under_it(store):
    with retold.record("a", store=store) as rec:
        rec.user("one")
        answer(store, "b")
        for refused in (store.log("a").append, store.log("a").delete):
            with pytest.raises(retold.Busy):
                refused()
        rec.text("still here")
    answer(store, "a", "two")
    session = retold.read("a", store=store)
    assert [message.text for message in session.history] == ["one", "still here", "two", "Hello"]
    assert (session.format, session.problems) == ("retold", [])


def test_a_deleted_log_is_gone_and_its_cursors_are_void(store):
    answer(store, "a"), answer(store, "b")
    log = store.log("a")
    cursor = log.read().cursor
    log.delete(), log.delete()
    assert (list(store.list()), log.changed(cursor), log.read(cursor).replaced) == (
        ["b"],
        True,
        True,
    )
    with pytest.raises(retold.Unreadable, match=r"(?i)no such"):
        retold.read("a", store=store)
    answer(store, "a", "A longer question than the first")
    assert log.read(cursor).replaced
    assert len(retold.read("a", store=store).runs) == 1


@pytest.mark.parametrize("name", ["", "..", "../a", "a/b", "a\\b", "/a", ".a", "a\0", "a\n", "C:a"])
def test_a_name_that_could_lead_elsewhere_is_refused(store, name, tmp_path):
    for use in (retold.record, retold.read):
        with pytest.raises(BadName):
            use(name, store=store)
    assert list(tmp_path.iterdir()) == []


def test_without_a_name_a_log_is_named_after_its_session(store):
    with retold.record(store=store) as rec:
        rec.user("Hi")
    assert list(store.list()) == [rec.session.meta.id]


def test_a_run_is_pending_until_its_writer_is_gone_and_is_closed_off_by_the_next(store):
    def statuses():
        return [run.status for run in retold.read("a", store=store).runs]

    follower = Follower(store.log("a"))
    with closing(store.log("a").append()) as writer:
        write(writer, events := unfinished())
        assert (statuses(), follower.read()) == (["pending"], (events, True, True))
    (end,), again, live = follower.read()
    assert (statuses(), end.status, again, live) == (["interrupted"], "interrupted", False, False)
    assert follower.read().events == []
    answer(store, "a")
    assert statuses() == ["interrupted", "completed"]
    assert follower.read() == (retold.read("a", store=store).events, True, False)


def test_python_follows_a_log_that_is_yet_to_be_written(store):
    async def main():
        async with aclosing(retold.follow("a", store=store)) as frames:
            first = asyncio.ensure_future(anext(frames))
            async with retold.record("a", store=store) as rec:
                rec.text("Hi")
                await first
                token = await anext(frames)
            return token.text, (await anext(frames)).kind

    assert asyncio.run(asyncio.wait_for(main(), PATIENCE)) == ("Hi", "done")


def test_the_chat_api_streams_finds_and_forgets(store):
    def fetch():
        return httpx2.get(f"{url}/api/v1/promptruns/{run}", headers=bearer(KEY), timeout=PATIENCE)

    with serving(retold.asgi(store, key=KEY)) as url:
        with subscribed(url, "a") as stream:
            run = answer(store, "a")
            assert [f["text"] for f in up_to(stream, "done") if "text" in f] == ["Hello"]
        assert fetch().json()["output"] == "Hello"
        store.log("a").delete()
        assert fetch().status_code == 404


def test_the_secret_is_long_and_stays(store):
    assert store.secret() == store.secret() and len(store.secret()) >= 32


def test_all_is_committed_before_a_model_is_asked_and_before_a_tool_runs(serve):
    store, waiting = MemoryStore(), []

    def note():
        waiting.append(len(store.rows["a"].lines) - store.rows["a"].committed)
        return Reply(calls=[("lookup", {})])

    serve(lambda seen: note())
    with OpenAI(http_client=retold.http_client()) as client, retold.record("a", store=store) as rec:
        client.chat.completions.create(model="m", messages=[{"role": "user", "content": "Hi"}])
        note()
        with rec.tool("by_hand"):
            note()
    assert waiting == [0, 0, 0]
