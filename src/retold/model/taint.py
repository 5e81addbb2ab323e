"""What a conversation has read. A flag is true, false or unknown (None), and only grows."""

from retold.model.value import Value

Flag = bool | None


def either(a: Flag, b: Flag) -> Flag:
    """Three-valued OR: true beats unknown, and unknown beats false."""
    if a or b:
        return True
    return None if a is None or b is None else False


class Taint(Value, frozen=True, omit_defaults=False):
    private: Flag = False
    untrusted: Flag = False
    private_cause: str | None = None
    """The id of the call that first made the flag true, where that is known."""
    untrusted_cause: str | None = None
    inferred: bool = False
    """Guessed from tool kinds, because the log has no trust labels."""

    def merge(self, other: "Taint", cause: str | None = None) -> "Taint":
        private = either(self.private, other.private)
        untrusted = either(self.untrusted, other.untrusted)
        if private is self.private and untrusted is self.untrusted:
            return self
        return Taint(
            private,
            untrusted,
            self.private_cause if self.private or not private else other.private_cause or cause,
            self.untrusted_cause
            if self.untrusted or not untrusted
            else other.untrusted_cause or cause,
            self.inferred or other.inferred,
        )

    @property
    def both(self) -> Flag:
        """Whether private and untrusted content have both been read."""
        if self.private is False or self.untrusted is False:
            return False
        return True if self.private and self.untrusted else None


CLEAN = Taint()
UNKNOWN = Taint(None, None)
PRIVATE = Taint(private=True)
