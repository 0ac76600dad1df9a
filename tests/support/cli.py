"""Runs the `finetune` executable in a subprocess."""

import subprocess

from tests.support.server import Service


def run_finetune(*arguments, exit_code=0, **options):
    """Run `finetune` with `arguments`, assert its `exit_code`, and return the `CompletedProcess`."""
    result = subprocess.run([Service.executable, *map(str, arguments)], capture_output=True, text=True, **options)
    assert result.returncode == exit_code, result.stderr
    return result
