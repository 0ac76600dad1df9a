"""Inference serving, batch inference and model evaluation. Versions that share a base model are batched together."""
