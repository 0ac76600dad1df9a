"""The training pipeline: from a data set to an evaluated model on disk."""
