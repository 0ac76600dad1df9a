"""Per-label comparison of two versions, which detects regressions that an aggregate metric hides."""

import math
from collections import Counter
from collections.abc import Collection

from finetune.schemas import Json
from finetune.tasks.metrics import LabelScores, Occurrences

_SIGNIFICANCE_LEVEL = 0.05
_MIN_REFERENCE_HITS = 3


def compute_sign_test(loss_count: int, gain_count: int) -> float:
    """Return the one-sided p-value P(X >= loss_count) for X ~ Binomial(loss_count + gain_count, 0.5)."""
    total = loss_count + gain_count
    log_factor = math.lgamma(total + 1) - total * math.log(2)
    terms = (log_factor - math.lgamma(k + 1) - math.lgamma(total - k + 1) for k in range(loss_count, total + 1))
    return min(sum(map(math.exp, terms)), 1.0)


def _count_extra_hits(first: Occurrences, second: Occurrences) -> Counter[int]:
    """Count, per label index, the (row, label) hits that are in `first` and not in `second`."""
    first_hits, second_hits = (
        Counter(zip(table.row_indexes.tolist(), table.label_indexes.tolist(), strict=True)) for table in (first, second)
    )
    return Counter(label for _, label in (first_hits - second_hits).elements())


def compare_labels(
    candidate: LabelScores, reference: LabelScores, candidate_labels: Collection[str], reference_labels: Collection[str]
) -> Json:
    """Report the labels that only one version has, and those on which the candidate's recall dropped.

    A drop must be significant by a paired sign test with Bonferroni correction. A label also counts as dropped if the
    candidate's recall is 0 and the reference's is at least 0.5, because a small support cannot reach significance.
    """
    losses = _count_extra_hits(reference.hits, candidate.hits)
    gains = _count_extra_hits(candidate.hits, reference.hits)
    threshold = _SIGNIFICANCE_LEVEL / max(len(losses | gains), 1)
    candidate_hits, _, supports = candidate.count_by_label().tolist()
    reference_hits = reference.count_by_label()[0].tolist()
    shared_indexes = [
        index for index, label in enumerate(candidate.labels) if label in candidate_labels and label in reference_labels
    ]
    dropped = []
    for index in shared_indexes:
        min_reference_hits = max(_MIN_REFERENCE_HITS, supports[index] / 2)
        has_lost_all_hits = candidate_hits[index] == 0 and reference_hits[index] >= min_reference_hits
        if has_lost_all_hits or compute_sign_test(losses[index], gains[index]) < threshold:
            hits = [candidate_hits[index], reference_hits[index]]
            dropped.append({"label": candidate.labels[index], "support": supports[index], "hits": hits})
    shared_losses = sum(losses[index] for index in shared_indexes)
    shared_gains = sum(gains[index] for index in shared_indexes)
    return {
        "new": sorted(set(candidate_labels) - set(reference_labels)),
        "lost": sorted(set(reference_labels) - set(candidate_labels)),
        "dropped": dropped,
        "is_worse_on_shared": compute_sign_test(shared_losses, shared_gains) < _SIGNIFICANCE_LEVEL,
    }
