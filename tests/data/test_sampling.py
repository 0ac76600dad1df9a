"""Tests for order-independent sampling."""

import random

import pytest

from finetune.data.sampling import HashSample


@pytest.mark.parametrize("seed", range(5))
def test_hash_sample_is_bounded_and_independent_of_order(seed):
    generator = random.Random(seed)
    items = [str(generator.randrange(300)) * generator.choice([1, 1, 40]) for _ in range(1000)]
    samples = []
    for ordered in (items, sorted(items)):
        sample = HashSample(max_count=50, max_characters=1500 + 300 * seed)
        for item in ordered:
            sample.add(item, item)
        samples.append(sample.get_items())
    assert samples[0] == samples[1]
    assert len(set(samples[0])) <= 50
    assert sum(map(len, set(samples[0]))) <= 1500 + 300 * seed + 120
