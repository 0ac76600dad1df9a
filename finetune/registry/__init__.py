"""The model registry: immutable versions, aliases, model cards, import and export."""
