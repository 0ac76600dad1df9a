"""The HTTP service and the CLI: routes, settings and authentication. Tensor code belongs in `finetune`."""
