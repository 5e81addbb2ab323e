"""Whose fault an exception is, by its kind and never by the words in it."""

from retold.model.events import RunEnded
from retold.recording.plain import plain_text


class InfraError(Exception):
    """Raise it for a fault that is not the agent's, such as a sandbox that would not start."""


def describe(error: BaseException) -> str:
    text = plain_text(error)
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def ending(error: BaseException) -> RunEnded:
    """How a run ends that this exception stopped."""
    if not isinstance(error, Exception):
        reason = f"the run was interrupted by {type(error).__name__}"
        return RunEnded("interrupted", reason, stop_cause="interrupted")
    return RunEnded(
        "failed", describe(error), "infra" if isinstance(error, InfraError) else "subject"
    )
