"""The errors that a user can act on. Their text is a whole message: what, where, what to do."""


class RetoldError(Exception):
    """Bad usage or bad input. The command line prints it as one line and exits with 2."""


class Unreadable(RetoldError, ValueError):
    """A file or document that cannot be opened at all. Lesser damage is a `Problem`."""


class Unrecognised(Unreadable):
    """A file in no format that retold reads."""


def is_log(path: object, error: Exception) -> bool:
    """Whether a file that cannot be read is worth a warning. Much JSON is just something else."""
    return not (isinstance(error, Unrecognised) and str(path).lower().endswith(".json"))
