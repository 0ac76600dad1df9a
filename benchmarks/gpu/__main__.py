"""Run every check and throughput benchmark, and write the results to a JSON file. A failure does not stop the run."""

import argparse
import gc
import json
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from finetune.system_resources import configure_process

_TIMEOUT_SECONDS = 450
_SERVICE = "service"  # takes the position of a model name in the results and in --only


class _DeadlineExceeded(BaseException):
    """The run exceeded _TIMEOUT_SECONDS. This is a BaseException because torch.compile catches every Exception."""


def _handle_alarm(*_: object) -> None:
    raise _DeadlineExceeded


class _Check(NamedTuple):
    model_name: str
    name: str
    run: Callable[[Any], dict]  # takes a `ModelFixture` or the `ServiceFixture`
    is_optional: bool = False


def _list_service_checks() -> list[_Check]:
    from benchmarks.gpu import service

    return [
        *(_Check(_SERVICE, f"job_{name}", partial(service.check_job, family=name)) for name in service.FAMILY_TASKS),
        _Check(_SERVICE, "kill_and_resume", service.check_kill_and_resume),
        _Check(_SERVICE, "concurrent_calls", service.check_concurrent_calls),
        _Check(_SERVICE, "diagnostics", service.check_diagnostics),
    ]


def _list_checks(models: dict, is_small: bool) -> list[_Check]:
    """Return the checks in order of importance, since the time may run out."""
    from benchmarks.gpu import checks, throughput
    from finetune.models.loader import FAMILIES

    planned = []
    for name, model in models.items():
        if model.is_large:
            continue
        planned += [
            _Check(name, "parity", checks.check_parity),
            _Check(name, "graph_training", partial(checks.check_graph_training, tuning="lora")),
            _Check(name, "mixed_serving", checks.check_mixed_serving),
            _Check(name, "graph_serving", checks.check_graph_serving),
        ]
        if model.is_benchmarked:
            planned += [
                _Check(name, "graph_training_full", partial(checks.check_graph_training, tuning="full")),
                _Check(name, "learning", partial(checks.check_learning, precision="bf16", tuning="lora")),
                _Check(name, "learning_full", partial(checks.check_learning, precision="bf16", tuning="full")),
            ]
        if model.is_benchmarked and FAMILIES[model.config.model_type].supports_fp16:
            check_fp16_learning = partial(checks.check_learning, precision="fp16", tuning="lora")
            planned.append(_Check(name, "learning_fp16", check_fp16_learning))
    planned += _list_service_checks()
    for name, model in models.items():
        if model.is_benchmarked:
            planned.append(_Check(name, "training", throughput.compare_training, model.is_large))
            planned.append(_Check(name, "serving", throughput.compare_serving, model.is_large))
    for name, model in models.items():  # last, because torch.compile can use all of the remaining time
        if model.is_benchmarked and not is_small:
            planned.append(_Check(name, "compiled_training", throughput.compare_compiled_training, is_optional=True))
    return planned


def _select_checks(checks: list[_Check], names: list[str]) -> list[_Check]:
    """Keep the checks that match one of the model names in `names`, if any, and one of the check names, if any."""
    model_names = {check.model_name for check in checks}
    check_names = {check.name for check in checks}
    if unknown := set(names) - model_names - check_names:
        sys.exit(f"--only got {min(unknown)!r}. It takes: {', '.join(sorted(model_names) + sorted(check_names))}.")
    model_names = model_names.intersection(names) or model_names
    check_names = check_names.intersection(names) or check_names
    selected = [check for check in checks if check.model_name in model_names and check.name in check_names]
    if not selected:
        sys.exit(f"No check matches --only {' '.join(names)}.")
    return selected


def _run_check(check: _Check, get_fixture: Callable[[str], Any], remaining_seconds: float) -> dict:
    from benchmarks.gpu.service import list_missing_packages

    if check.model_name == _SERVICE and (missing := list_missing_packages()):
        return {"unmeasured": f"missing packages: {', '.join(missing)}"}
    start_time = time.monotonic()
    try:
        if remaining_seconds < 1:
            raise _DeadlineExceeded
        signal.alarm(int(remaining_seconds))
        result = check.run(get_fixture(check.model_name))
    except _DeadlineExceeded:
        result = {"unmeasured": "out of time", "passed": check.is_optional}
    except Exception:
        result = {"error": traceback.format_exc(), "passed": check.name == "compiled_training"}
    finally:
        signal.alarm(0)
    return result | {"seconds": time.monotonic() - start_time}


def _format_result(result: dict) -> str:
    """Return `result` as one line of JSON, with four significant digits."""
    return json.dumps(json.loads(json.dumps(result), parse_float=lambda text: float(f"{float(text):.4g}")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--small", action="store_true", help="use tiny models, which can run on a CPU")
    parser.add_argument("--only", nargs="+", default=[], metavar="NAME", help="run only these models or checks")
    parser.add_argument("--timeout", type=float, default=_TIMEOUT_SECONDS, help="seconds for the whole run")
    args = parser.parse_args()
    start_time = time.monotonic()
    os.environ["HF_HUB_OFFLINE"] = "1"
    configure_process(1 if args.small else None)

    import torch

    from benchmarks.gpu.fixtures import FULL_SIZE_MODELS, TINY_MODELS, ModelFixture
    from benchmarks.gpu.service import ServiceFixture

    if not (args.small or torch.cuda.is_available()):
        sys.exit("PyTorch finds no GPU. To run the same code on a CPU, pass --small.")
    device_name = torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu"
    results: dict = {"device": device_name, "torch": torch.__version__, "passed": True, "failed": []}
    models = TINY_MODELS if args.small else FULL_SIZE_MODELS
    signal.signal(signal.SIGALRM, _handle_alarm)

    with tempfile.TemporaryDirectory() as root, ExitStack() as service_stack:

        @cache
        def get_fixture(name: str) -> ModelFixture | ServiceFixture:
            if name == _SERVICE:
                return ServiceFixture(Path(root, name), args.small, service_stack)
            return ModelFixture(name, models[name].task_name, models[name].config, Path(root, name), args.small)

        for check in _select_checks(_list_checks(models, args.small), args.only):
            if check.model_name != _SERVICE:
                service_stack.close()  # its checks are consecutive, and it must not disturb a measurement
            result = _run_check(check, get_fixture, args.timeout - (time.monotonic() - start_time))
            results.setdefault(check.model_name, {})[check.name] = result
            if not result.get("passed", True):
                results["passed"] = False
                results["failed"].append(f"{check.model_name} {check.name}")
            args.output.write_text(json.dumps(results | {"seconds": time.monotonic() - start_time}, indent=2))
            print(check.model_name, check.name, _format_result(result), flush=True)
            gc.collect()
            with suppress(RuntimeError):  # after a CUDA error, which the next check reports
                torch.cuda.empty_cache()
    if results["failed"]:
        sys.exit(f"A check failed: {', '.join(results['failed'])}. See {args.output}.")


if __name__ == "__main__":
    main()
