"""One `TaskDefinition` per task. This package does not import torch."""
