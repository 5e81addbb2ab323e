"""Figures and summaries in words, the same in every medium. Unknown is never written as zero."""

from retold.model.config import Config
from retold.model.history import Call
from retold.model.tools import Taint, command_of
from retold.model.value import json_text
from retold.reports.inert import inert
from retold.session.session import Run, Session
from retold.session.spend import Spend

_TELLING = (
    *("file_path", "path", "pattern", "query", "url"),
    *("description", "prompt", "skill", "name"),
)


def one_line(text: str, limit: int = 100) -> str:
    line = " ".join(inert(text[: limit * 8]).split())
    return line if len(line) <= limit else f"{line[: limit - 1]}…"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def duration(ms: float) -> str:
    if ms < 59_950:
        return f"{ms:.0f} ms" if ms < 1000 else f"{ms / 1000:.1f} s"
    minutes, seconds = divmod(round(ms / 1000), 60)
    return f"{minutes} min {seconds} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def dollars(amount: float) -> str:
    if amount >= 1 or amount == 0:
        return f"${amount:,.2f}"
    return f"${amount:.4f}" if amount >= 1e-4 else "<$0.0001"


def tokens(spend: Spend) -> str:
    if not spend.reported:
        return "tokens unknown"
    cached = f" ({spend.cache_read_tokens:,} cached)" if spend.cache_read_tokens else ""
    at_least = "at least " if spend.lower_bound else ""
    return f"{at_least}{spend.input_tokens:,} tokens in{cached}, {spend.output_tokens:,} out"


def cost(spend: Spend) -> str:
    unpriced = f" (no price for {', '.join(spend.unpriced)})" if spend.unpriced else ""
    if spend.cost_usd is None:
        return f"cost unknown{unpriced}"
    at_least = "at least " if spend.lower_bound or spend.unpriced else ""
    return f"{at_least}{dollars(spend.cost_usd)}{unpriced}"


def taint(value: Taint) -> str:
    """Empty for a clean one."""
    flags = {"private": value.private, "untrusted": value.untrusted}
    words = [name if flag else f"maybe {name}" for name, flag in flags.items() if flag is not False]
    return f"read {' and '.join(words)} content{' (inferred)' * value.inferred}" if words else ""


def gist(call: Call, limit: int = 100) -> str:
    """The part of a call's arguments that says most about it."""
    given = call.block.input
    if call.profile.kind == "shell":
        return one_line(command_of(given), limit)
    if isinstance(given, dict) and not call.emit:
        for key in _TELLING:
            if isinstance(given.get(key), str) and (
                len(given) == 1 or call.profile.kind != "other"
            ):
                return one_line(given[key], limit)
    return one_line(given if isinstance(given, str) else json_text(given) if given else "", limit)


def config_change(old: Config | None, new: Config) -> str:
    if old is None:
        tools = f", {plural(len(new.tools), 'tool')}" if new.tools else ""
        return f"model {new.model or 'unknown'}{tools}"
    changes = []
    for name in Config.__struct_fields__:
        before, after = getattr(old, name), getattr(new, name)
        if before == after:
            continue
        if name == "settings":
            changed = [key for key in before | after if before.get(key) != after.get(key)]
            changes.append(f"{', '.join(changed)} changed")
        elif name in ("system_prompt", "tool_specs"):
            changes.append("system prompt changed" if name == "system_prompt" else "tools changed")
        else:
            shown = ("unset" if value is None else value for value in (before, after))
            changes.append("{} {} → {}".format(name.replace("_", " "), *shown))
    return "; ".join(changes)


def byline(session: Session) -> list[str]:
    meta = session.meta
    started = meta.created_at.astimezone().strftime("%Y-%m-%d %H:%M") if meta.created_at else None
    agent = " ".join(filter(None, [meta.agent, meta.agent_version]))
    extract = None if meta.extract is None else "an extract of a longer session"
    return [part for part in (agent, meta.id, started, meta.workspace, extract) if part]


def outcome(run: Run) -> str | None:
    """How it ended, unless it simply completed."""
    if run.status != "completed":
        return run.status
    return "cut short" if run.reason else None


def calls(span: Session | Run) -> str:
    """Its subagents' too."""
    count = plural(sum(1 for part in span.tree() for _ in part.calls()), "tool call")
    if not any("calls" in gap.hides for gap in span.all_gaps()):
        return count
    return "tool calls unknown" if count.startswith("0") else f"at least {count}"


def footer(span: Session | Run) -> list[str]:
    """Totals for the whole tree."""
    spend, tree = span.spend(), list(span.tree())
    found = [
        plural(len(span.runs), "run") if isinstance(span, Session) else None,
        calls(span),
        plural(len(tree) - 1, "subagent") if len(tree) > 1 else None,
        tokens(spend),
        cost(spend),
        None if span.duration_ms is None else duration(span.duration_ms),
        taint(span.convo.taint if isinstance(span, Session) else span.taint),
        plural(len(span.problems), "problem")
        if isinstance(span, Session) and span.problems
        else None,
    ]
    return [part for part in found if part]
