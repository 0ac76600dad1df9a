"""OpenAI- and Hugging Face-compatible routes, implemented by conversion to native requests."""
