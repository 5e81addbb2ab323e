from contextvars import ContextVar

judge_log = ContextVar("x", default=None)
