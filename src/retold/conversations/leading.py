"""Which of a program's conversations is the session, where the others are its subagents.

It is the first, unless that is one request without tools, as for a title, and a later one is more.
"""

from msgspec.structs import replace

from retold.model import events as e
from retold.session.session import Session


def leading_events(session: Session) -> list[e.Event] | None:
    """The session's events with another conversation in the lead. None if the right one is."""
    lead = next(filter(_is_more_than_a_question, [session, *session.subagents]), session)
    if lead is session:
        return None
    # The two change places, ids included, so that the session keeps its own.
    root, other = session.meta, lead.meta
    swapped = {None: other.id, other.id: None}
    events: list[e.Event] = [
        e.header(replace(other, id=root.id, parent=None, created_at=root.created_at)),
        e.header(replace(root, id=other.id, parent=other.parent), other.id),
    ]
    for event in session.events:
        if event.subagent not in swapped:
            events.append(event)
        elif type(event) is not e.Header:
            events.append(replace(event, subagent=swapped[event.subagent]))
    return events


def _is_more_than_a_question(session: Session) -> bool:
    answered = sum(attempt.answered and attempt.error is None for attempt in session.attempts)
    return answered > 1 or any(config.tool_specs for config in session.configs)
