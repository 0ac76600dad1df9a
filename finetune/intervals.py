"""The 95% confidence interval of a proportion."""

import math

_Z_95 = 1.96


def compute_wilson_interval(proportion: float, trial_count: int) -> tuple[float, float]:
    """Return the 95% Wilson score interval, clamped so that it contains `proportion`."""
    if trial_count == 0:
        return 0.0, 1.0
    ratio = _Z_95**2 / trial_count
    center = proportion + ratio / 2
    radius = math.sqrt(ratio * proportion * (1 - proportion) + ratio**2 / 4)
    low = max((center - radius) / (1 + ratio), 0.0)
    high = min((center + radius) / (1 + ratio), 1.0)
    return min(low, proportion), max(high, proportion)
