"""Detection of mislabelled rows by their area under the margin (Pleiss et al. 2020).

A row's margin is its label's logit minus the highest other logit. Margins are recorded from the forward passes of
training, at no extra cost. The final model must then confirm each candidate.
"""

from collections import defaultdict
from collections.abc import Sequence
from statistics import median

import numpy as np
import torch
from torch import Tensor

from finetune.models.base import AdaptedModel
from finetune.schemas import Json
from finetune.tasks.base import EvalOutputs
from finetune.tasks.encoder import EncoderTask
from finetune.tasks.windowing import EncodedExample
from finetune.training.dataset import EncodedDataset
from finetune.training.process_group import ProcessGroup
from finetune.training.trainer import evaluate_model

_MAX_CANDIDATES = 1000
_REFERENCE_ROW_COUNT = 128
_LEARNED_LABEL_MARGIN = 0.5  # a label counts as learned if the median margin of its rows exceeds this
_MEMORIZED_ROW_MARGIN = -2.0  # a row with a lower mean margin and a positive final margin was memorized


def _compute_margins(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's margin, and the index of the best label other than its own."""
    alternative_logits, alternatives = logits.scatter(1, labels[:, None], -torch.inf).max(1)
    return logits.gather(1, labels[:, None])[:, 0] - alternative_logits, alternatives


class LabelErrorTracker:
    """An `OutputListener` that accumulates each row's margin during training and validation."""

    def __init__(self, row_count: int) -> None:
        # Stored in checkpoints. Columns: margin sum, observation count, label, and the latest best alternative label.
        self.table = torch.zeros(row_count, 4)

    def load_table(self, table: Tensor) -> None:
        """Restore a checkpoint's table, unless an upgrade has changed which rows of the file are used."""
        if table.shape == self.table.shape:
            self.table = table.clone()

    def record_training_outputs(self, rows: Sequence[EncodedExample], outputs: Tensor) -> None:
        labels = torch.tensor([row.target[0] for row in rows])
        indexes = torch.tensor([row.dataset_index for row in rows])
        margins, alternatives = _compute_margins(outputs, labels)
        totals = self.table[indexes]
        self.table[indexes] = torch.stack([totals[:, 0] + margins, totals[:, 1] + 1, labels, alternatives], 1).float()

    def record_eval_outputs(self, rows: Sequence[EncodedExample], eval_outputs: EvalOutputs) -> None:
        self.record_training_outputs(rows, torch.from_numpy(eval_outputs.details[:, 1:]))

    def gather_tables(self, process_group: ProcessGroup) -> None:
        """Merge the tables of all ranks, each of which recorded its own shard of every batch."""
        tables = torch.stack(process_group.gather_objects([self.table]))
        # Take each row's labels from the rank that observed it most often.
        most_observed = tables[tables[:, :, 1].argmax(0), torch.arange(tables.shape[1])]
        self.table = torch.cat([tables[:, :, :2].sum(0), most_observed[:, 2:]], 1)

    def get_candidates(self) -> list[Json]:
        """Return the rows whose mean margin is negative, lowest first, each with its label's median margin."""
        margin_sums, counts, labels, _ = self.table.T
        margins = margin_sums / counts.clamp(min=1)
        margins_by_label = defaultdict(list)
        for label, margin in zip(labels[counts > 0].tolist(), margins[counts > 0].tolist(), strict=True):
            margins_by_label[label].append(margin)
        medians = {label: median(label_margins) for label, label_margins in margins_by_label.items()}
        return [
            {"row": index, "margin": float(margins[index]), "label_margin": medians[float(labels[index])]}
            for index in margins.argsort(stable=True)[:_MAX_CANDIDATES].tolist()
            if margins[index] < 0
        ]


def _evaluate_margins(
    task: EncoderTask, model: AdaptedModel, rows: EncodedDataset
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each row's label, best alternative label and margin under `model`."""
    details = torch.from_numpy(evaluate_model(task, model, rows).details)
    labels = details[:, 0].long()
    margins, alternatives = _compute_margins(details[:, 1:], labels)
    return labels.numpy(), alternatives.numpy(), margins.numpy()


def confirm_wrong_labels(
    task: EncoderTask, model: AdaptedModel, candidates: list[Json], rows: EncodedDataset
) -> list[Json]:
    """Return the candidates that the final `model` confirms.

    The model must have learned the row's label from the other rows. The row's final margin must also be negative or,
    if the row was memorized, below the median margin of `rows`.
    """
    candidates = [candidate for candidate in candidates if candidate["label_margin"] > _LEARNED_LABEL_MARGIN]
    if not candidates:
        return []
    _, _, reference_margins = _evaluate_margins(task, model, rows.sample(_REFERENCE_ROW_COUNT))
    median_margin = np.median(reference_margins)
    results = _evaluate_margins(task, model, rows.select([candidate["row"] for candidate in candidates]))
    return [
        {
            "row": candidate["row"],
            "label": task.labels[label],
            "suggested": task.labels[alternative],
            "score": float(torch.tensor(-candidate["margin"]).sigmoid()),
        }
        for candidate, label, alternative, margin in zip(candidates, *results, strict=True)
        if margin < 0 or (candidate["margin"] < _MEMORIZED_ROW_MARGIN and margin < median_margin)
    ]
