"""Finding, loading and running base checkpoints. Everything that differs between families is here."""
