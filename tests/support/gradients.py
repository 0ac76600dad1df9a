"""Collect gradients, to compare them between implementations."""

import torch

from tests.support.training import build_trainer


def pop_gradients(trainable_model):
    """Return the gradients by weight name, and clear them."""
    gradients = {name: weight.grad for name, weight in trainable_model.weights.items()}
    for parameter in trainable_model.parameters:
        parameter.grad = None
    return gradients


def flatten_gradients(gradients):
    return torch.cat([gradient.flatten() for gradient in gradients.values()])


def compute_loss_and_gradients(fixture, rows, max_tokens):
    """Run `rows` in micro-batches of at most `max_tokens`, and return the loss and the gradients by weight name."""
    trainer = build_trainer(fixture)
    trainer.micro_batch_tokens = max_tokens
    loss, _ = trainer.accumulate_gradients(rows)
    return loss, pop_gradients(fixture.trainable_model)
