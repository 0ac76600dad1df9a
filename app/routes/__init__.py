"""The native REST routes. They delegate to the `finetune` package."""
