"""Persistent storage in the home directory: the database, uploads and base model checkpoints."""
