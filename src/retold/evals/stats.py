"""Intervals and tests. The unit is always the sample: repeats of one are not independent."""

import math
from collections import defaultdict
from collections.abc import Sequence
from fractions import Fraction

LEVEL = 0.95
_Z = 1.959963984540054
_EXACT_WORK = 2_000_000


def wilson(rate: float, samples: int) -> tuple[float, float]:
    """The interval of a rate. With repeats it errs on the wide side, never on the narrow."""
    pull = _Z**2 / samples
    centre = (rate + pull / 2) / (1 + pull)
    half = _Z * math.sqrt(rate * (1 - rate) / samples + pull / (4 * samples)) / (1 + pull)
    return 0.0 if rate == 0 else centre - half, 1.0 if rate == 1 else centre + half


def pass_at_k(passed: int, scored: int, k: int) -> float:
    """The chance that some of k trials passes. `k` is capped at the number scored."""
    return 1 - pass_all_k(scored - passed, scored, k)


def pass_all_k(passed: int, scored: int, k: int) -> float:
    """pass^k: the chance that all of k trials pass."""
    k = min(k, scored)
    return math.comb(passed, k) / math.comb(scored, k)


def percentile(ordered: Sequence[float], share: float) -> float:
    """By nearest rank, so it is a value that was seen."""
    return ordered[max(0, math.ceil(share * len(ordered)) - 1)]


def paired(differences: Sequence[Fraction]) -> tuple[float, tuple[float, float]]:
    """The p-value, and an interval that leaves out zero only if the test agrees."""
    p_value, (low, high) = sign_flip_p(differences), paired_interval(differences)
    # The interval is approximate, and with few samples the exact test is the stricter.
    return p_value, (low, high) if p_value < 1 - LEVEL else (min(low, 0.0), max(high, 0.0))


def sign_flip_p(differences: Sequence[Fraction]) -> float:
    """Two-sided: how often a sum this far from zero comes of tossing a coin for each sign.

    With one trial a sample it is McNemar's exact test. It is exact unless that would be slow,
    and by then the normal curve is close.
    """
    scale = math.lcm(*{d.denominator for d in differences})
    steps = [int(d * scale) for d in differences if d]
    if not (observed := abs(sum(steps))):
        return 1.0
    if len(steps) * sum(map(abs, steps)) > _EXACT_WORK:
        spread = math.sqrt(2 * sum(step * step for step in steps))
        return math.erfc((observed - math.gcd(*steps)) / spread)
    chances: dict[int, float] = {0: 1.0}
    for step in steps:
        after: dict[int, float] = defaultdict(float)
        for total, chance in chances.items():
            after[total + step] += chance / 2
            after[total - step] += chance / 2
        chances = after
    return min(1.0, sum(chance for total, chance in chances.items() if abs(total) >= observed))


def paired_interval(differences: Sequence[Fraction]) -> tuple[float, float]:
    """Of the mean difference, by Agresti and Min: it has width even when all pairs agree."""
    values = [float(d) for d in differences]
    count = len(values) + 2
    mean = sum(values) / count
    half = _Z * math.sqrt(((sum(d * d for d in values) + 1) / count - mean**2) / count)
    return max(-1.0, mean - half), min(1.0, mean + half)
