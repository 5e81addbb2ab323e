"""The `session` export: all that the fold built, as one JSON document."""

import msgspec

from retold.model.history import Message
from retold.model.value import Json
from retold.session.session import Run, Session, Stretch


def session_document(session: Session) -> Json:
    configs = {id(config): index for index, config in enumerate(session.configs)}
    timeline = session.taint_timeline

    def message(m: Message) -> Json:
        fields = {
            name: getattr(m, name) for name in ("id", "role", "origin", "standing", "run", "time")
        }
        return fields | {"config": configs.get(id(m.config)), "content": m.content}

    convo = session.convo.messages
    return {
        "meta": session.meta,
        "runs": [_run(run) for run in session.runs],
        "history": [message(m) for m in session.history],
        "convo": {
            "messages": [{"id": m.id, "role": m.role, "content": m.content} for m in convo],
            "taint": session.convo.taint,
        },
        "configs": [
            msgspec.structs.asdict(config) | {"tools": config.tools} for config in session.configs
        ],
        "config_positions": session.config_positions,
        "taint_timeline": [timeline.covering(index) for index in range(len(convo))],
        "rewrites": session.rewrites,
        "attempts": session.attempts,
        "episode": session.episode,
        "spend": session.spend(),
        "gaps": _gaps(session),
        "subagents": [session_document(subagent) for subagent in session.subagents],
        "problems": [
            {"kind": p.kind, "file": p.file, "line": p.line, "message": p.message}
            for p in session.problems
        ],
    }


def _gaps(stretch: Stretch) -> list[Json]:
    return [{"reason": gap.reason, "hides": gap.hides} for gap in stretch.own_gaps()]


def _run(run: Run) -> Json:
    return {
        "id": run.id,
        "status": run.status,
        "stop_cause": run.stop_cause,
        "error": run.error,
        "started_at": run.started_at,
        "duration_ms": run.duration_ms,
        "prompt": run.prompt.id if run.prompt else None,
        "data": run.data,
        "gaps": _gaps(run),
    }
