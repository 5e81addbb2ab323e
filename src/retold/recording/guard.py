"""The trifecta rule: nothing is sent out once private and untrusted content have both been read."""

from collections.abc import Sequence

from retold.model.taint import Taint
from retold.model.tools import Profile


def forbids(taint: Taint, batch: Sequence[Profile], beside: Sequence[Profile]) -> list[bool]:
    """For each call of a batch, whether it must not run. What is unknown counts as true.

    What the batch and the calls `beside` it may read counts too, or reading and sending at once
    would slip by.
    """
    for profile in (*batch, *beside):
        taint = taint.merge(profile.taint)
    return [taint.both is not False and profile.sends is not False for profile in batch]
