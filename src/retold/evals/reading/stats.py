"""Intervals and tests. The unit is always the sample: repeats of one are not independent."""

import math
import random
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from functools import cache, lru_cache
from itertools import islice

LEVEL = 0.95
_Z = 1.959963984540054
_EXACT_WORK = 2_000_000

STEPS = 720_720
"""A change from 0 to 1 is this many steps. It divides by 1 to 16, so equal means of trials tie."""
_ENUMERATED = 12
_DRAWS = 2**_ENUMERATED
_TOSSED = 400
"""More samples than this change nothing in how a standardised sum is spread."""


def wilson(rate: float, samples: int) -> tuple[float, float]:
    """The interval of a rate. With repeats it errs on the wide side, never on the narrow."""
    pull = _Z**2 / samples
    centre = (rate + pull / 2) / (1 + pull)
    half = _Z * math.sqrt(rate * (1 - rate) / samples + pull / (4 * samples)) / (1 + pull)
    return 0.0 if rate == 0 else centre - half, 1.0 if rate == 1 else centre + half


def pass_at_k(passed: int, scored: int, k: int) -> float:
    """The chance that some of k trials passes. At least k must have been scored."""
    return 1 - pass_all_k(scored - passed, scored, k)


def pass_all_k(passed: int, scored: int, k: int) -> float:
    """pass^k: the chance that all of k trials pass. At least k must have been scored."""
    return math.comb(passed, k) / math.comb(scored, k)


def percentile(ordered: Sequence[float], share: float) -> float:
    """By nearest rank, so it is a value that was seen."""
    return ordered[max(0, math.ceil(share * len(ordered)) - 1)]


def joint_p(measures: Sequence[Mapping[str, int]]) -> list[float]:
    """A two-sided p-value for each measure, given as the steps of the samples that moved in it.

    This is Westfall and Young's step-down test. A coin is tossed for each sample, for all measures
    at once, and each is held against the largest statistic among itself and those less clear. A
    measure that did not move, or that moved just as another did, therefore costs nothing.
    """
    keys = [_lowest_terms(steps) for steps in measures]
    sizes = {key: _statistic([step for _, step in key]) for key in set(keys) if key}
    clearest = sorted((key for key in dict.fromkeys(keys) if key), key=lambda key: -sizes[key])
    if len(clearest) == 1 and _has_formula(steps := [step for _, step in clearest[0]]):
        alone = sign_flip_p(steps)
        return [alone if key else 1.0 for key in keys]
    numbers: dict[str, int] = {}
    tossed = [
        [(numbers.setdefault(name, len(numbers)), step) for name, step in islice(key, _TOSSED)]
        for key in clearest
    ]
    coins = lru_cache(4 * _TOSSED)(_coins)
    largest, chances = [0.0] * _DRAWS, {}
    for key, some in zip(reversed(clearest), reversed(tossed), strict=True):
        drawn = _drawn(some, coins)
        largest = [a if a > b else b for a, b in zip(largest, drawn, strict=True)]
        bar = sizes[key] - 1e-9
        chances[key] = max(1, len([size for size in largest if size >= bar])) / _DRAWS
    least = 0.0
    for key in clearest:
        least = chances[key] = max(least, chances[key])
    return [chances.get(key, 1.0) for key in keys]


def _lowest_terms(steps: Mapping[str, int]) -> tuple[tuple[str, int], ...]:
    unit = math.gcd(*steps.values())
    return tuple([(name, step // unit) for name, step in steps.items()])


def _statistic(steps: Sequence[int]) -> float:
    """The sum, standardised. It cannot pass the root of the number of samples that moved."""
    return abs(sum(steps)) / math.hypot(*steps)


def _has_formula(steps: Sequence[int]) -> bool:
    return len(steps) > _TOSSED or len(steps) * sum(map(abs, steps)) <= _EXACT_WORK


def _drawn(steps: Sequence[tuple[int, int]], coins: Callable[[int], int]) -> list[float]:
    """The statistic in each draw. One long integer holds them all, with 32 bits for each."""
    whole = sum(abs(step) for _, step in steps)
    downward = sum(-step for _, step in steps if step < 0)
    # In each draw, the sum of the steps that point up: a fall does where its coin turns it over.
    upward = (whole - downward) * _ones() - sum(step * coins(number) for number, step in steps)
    scale = math.hypot(*(step for _, step in steps))
    lanes = memoryview(upward.to_bytes(4 * _DRAWS, sys.byteorder)).cast("I")
    return [abs(2 * up - whole) / scale for up in lanes]


def _coins(number: int) -> int:
    """1 in each draw that turns this sample over. The first few go through every combination."""
    if number < _ENUMERATED:
        run = 2**number
        return int.from_bytes((b"\0\0\0\1" * run + b"\0\0\0\0" * run) * (_DRAWS // run // 2))
    return random.Random(number).getrandbits(32 * _DRAWS) & _ones()


@cache
def _ones() -> int:
    return int.from_bytes(b"\0\0\0\1" * _DRAWS)


def sign_flip_p(differences: Sequence[Fraction | int]) -> float:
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


def paired_interval(differences: Sequence[float], samples: int = 0) -> tuple[float, float]:
    """Of the mean difference, by Agresti and Min: it has width even when all pairs agree.

    With the number of `samples`, the differences that are zero may be left out.
    """
    count = max(samples, len(differences)) + 2
    mean = float(sum(differences)) / count
    half = _Z * math.sqrt(((sum(d * d for d in differences) + 1) / count - mean**2) / count)
    return max(-1.0, mean - half), min(1.0, mean + half)
