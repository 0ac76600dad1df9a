"""Checks of the real service over REST, with random weights and a byte-level tokenizer that needs no download."""

import importlib.metadata
import importlib.util
import json
import os
import random
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers as hf
from prometheus_client.parser import text_string_to_metric_families
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from benchmarks.service import start_server
from finetune import Client
from finetune.ops.device import get_default_device
from finetune.response_types import format_prediction
from finetune.schemas import Json, TaskName
from finetune.urls import JOBS_PATH

FAMILY_TASKS: dict[str, TaskName] = {
    "bert": "classification",
    "distilbert": "classification",
    "roberta": "classification",
    "modernbert": "classification",
    "gpt2": "generation",
    "llama": "generation",
    "t5": "summarization",
    "bart": "summarization",
}
_ROUTES = {"classification": "classify", "generation": "generate", "summarization": "summarize"}
# What the service imports in addition to the other checks' packages.
_REQUIRED_MODULES = (
    "alembic chardet fastapi fastapi_offline filelock ijson markdown_it openpyxl optuna orjson plotly "
    "pydantic_settings python_multipart rouge_score sacrebleu sqlalchemy standardwebhooks typer uvicorn"
).split()
_DISTRIBUTION_NAME = "finetune-service"
_REPOSITORY_ROOT = Path(__file__).parents[2]
_SPECIAL_TOKENS = {"pad_token": "<pad>", "eos_token": "</s>", "bos_token": "<s>", "unk_token": "<unk>"}
_VOCABULARY = [*_SPECIAL_TOKENS.values(), *sorted(pre_tokenizers.ByteLevel.alphabet())]
_TARGETS = {"aaaa": "north", "bbbb": "south", "cccc": "east"}  # by the word that a text repeats
_ROW_COUNT = 120
_BATCH_SIZE = 8
_MIN_MATCH_FRACTION = 0.9  # a batch's shape changes the rounding of 16-bit sums
_MAX_STEP_COUNT = 100_000


def list_missing_packages() -> list[str]:
    missing = [name for name in _REQUIRED_MODULES if importlib.util.find_spec(name) is None]
    try:
        importlib.metadata.version(_DISTRIBUTION_NAME)
    except importlib.metadata.PackageNotFoundError:
        missing.append(_DISTRIBUTION_NAME)
    return missing


def _build_model(family: str, width: int) -> Any:
    """Return a random two-layer model. Its weights are larger than the default, so that LoRA alone can fit the data."""
    common: Json = {"vocab_size": len(_VOCABULARY), "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2}
    std = width**-0.5
    sizes = common | {"hidden_size": width, "num_hidden_layers": 2, "num_attention_heads": 4}
    feed_forward = {"intermediate_size": 2 * width, "initializer_range": std}
    bart_sizes = common | {"d_model": width, "init_std": std, "decoder_start_token_id": 1, "forced_eos_token_id": None}
    for stack in ("encoder", "decoder"):
        bart_sizes |= {f"{stack}_layers": 2, f"{stack}_attention_heads": 4, f"{stack}_ffn_dim": 2 * width}
    t5_sizes = common | {"d_model": width, "d_kv": width // 4, "d_ff": 2 * width, "num_layers": 2, "num_heads": 4}
    model_class, values = {
        "bert": (hf.BertModel, sizes | feed_forward),
        "distilbert": (hf.DistilBertModel, sizes | {"hidden_dim": 2 * width, "initializer_range": std}),
        "roberta": (hf.RobertaModel, sizes | feed_forward),
        "modernbert": (hf.ModernBertForMaskedLM, sizes | feed_forward | {"cls_token_id": 2, "sep_token_id": 1}),
        "gpt2": (hf.GPT2LMHeadModel, sizes | {"initializer_range": std}),
        "llama": (hf.LlamaForCausalLM, sizes | feed_forward | {"num_key_value_heads": 2}),
        "t5": (hf.T5ForConditionalGeneration, t5_sizes | {"decoder_start_token_id": 0}),
        "bart": (hf.BartForConditionalGeneration, bart_sizes),
    }[family]
    torch.manual_seed(0)
    return model_class(model_class.config_class(**values))


def _build_tokenizer(task_name: TaskName) -> Any:
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(_VOCABULARY)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    if task_name != "generation":
        tokenizer.post_processor = processors.TemplateProcessing(
            single="<s> $A </s>", pair="<s> $A </s> $B </s>", special_tokens=[("<s>", 2), ("</s>", 1)]
        )
    return hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **_SPECIAL_TOKENS)


def _generate_pairs(count: int, seed: int) -> list[tuple[str, str]]:
    generator = random.Random(seed)
    pairs = []
    for index in range(count):
        word, target = list(_TARGETS.items())[index % len(_TARGETS)]
        pairs.append((" ".join([str(generator.randrange(10**4)), *[word] * generator.randint(2, 5)]), target))
    return pairs


def _wait_until[T](get_value: Callable[[], T]) -> T:
    """Poll until `get_value` returns a truthy value. The deadline of the whole run is the only timeout."""
    while not (value := get_value()):
        time.sleep(0.05)
    return value


class ServiceFixture:
    """A service on a new home in `directory`. It runs until `exit_stack` is closed."""

    def __init__(self, directory: Path, is_small: bool, exit_stack: ExitStack) -> None:
        self.is_small = is_small
        self.device_type = get_default_device().type
        self.has_gpu = self.device_type == "cuda"
        self._directory = directory
        self._jobs: dict[str, Any] = {}
        (directory / "models").mkdir(parents=True, exist_ok=True)
        environment = {name: value for name, value in os.environ.items() if not name.startswith("FINETUNE_")}
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_REPOSITORY_ROOT), os.environ.get("PYTHONPATH")]))
        environment["FINETUNE_MODEL_DIR"] = str(directory / "models")
        environment["FINETUNE_DEVICE"] = self.device_type
        if is_small:
            environment["FINETUNE_THREADS"] = "1"
        command = [sys.executable, "-m", "app.cli", "serve", "--home", str(directory / "home")]
        log_file = exit_stack.enter_context((directory / "service.log").open("ab"))
        try:
            url, self._process = exit_stack.enter_context(
                start_server(*command, env=environment, stdout=log_file, stderr=subprocess.STDOUT)
            )
        except RuntimeError as error:
            error.add_note(self.read_log())
            raise
        self.client = exit_stack.enter_context(Client(url))
        rows = [json.dumps({"text": text, "target": target}) for text, target in _generate_pairs(_ROW_COUNT, 0)]
        (directory / "rows.jsonl").write_text("\n".join(rows))
        self._file_id = self.client.upload(directory / "rows.jsonl")

    def read_log(self, name: str = "service.log") -> str:
        path = self._directory / name
        return path.read_text(errors="replace")[-3000:] if path.exists() else ""

    def submit_job(self, family: str, name: str, step_count: int) -> str:
        """Submit a LoRA job for the model `name`, on a random base of `family`, and return the job's id."""
        task_name = FAMILY_TASKS[family]
        base_directory = self._directory / "models" / f"random-{family}"
        if not base_directory.exists():
            _build_model(family, 64 if self.is_small else 256).save_pretrained(base_directory)
            _build_tokenizer(task_name).save_pretrained(base_directory)
        hyperparameters = {"max_steps": step_count, "batch_size": _BATCH_SIZE, "patience": 1000, "refit": False}
        return self.client.submit(
            self._file_id,
            task=task_name,
            model=base_directory.name,
            suffix=name,
            tuning="lora",
            hyperparameters=hyperparameters | {"learning_rate": 3e-3 if self.is_small else 1e-3},
        )["id"]

    def wait_for_success(self, job_id: str) -> Any:
        job = self.client.wait(job_id)
        if job["status"] != "succeeded":
            raise RuntimeError(f"The job failed: {job['error']}\n{self.read_log(f'home/logs/{job_id}')}")
        return job

    def train_once(self, family: str) -> Any:
        """Return the finished job of the model tuned-`family`."""
        if family not in self._jobs:
            job_id = self.submit_job(family, f"tuned-{family}", 60 if self.is_small else 120)
            self._jobs[family] = self.wait_for_success(job_id)
        return self._jobs[family]

    def list_events(self, job_id: str) -> list[Json]:
        return self.client.request("GET", f"{JOBS_PATH}/{job_id}/events", params={"order": "asc"})["data"]

    def describe_job(self, job: Json) -> Json:
        """Summarize a successful job. It passes if it used graphs on a GPU, and none on a CPU."""
        warnings = [event["message"] for event in self.list_events(job["id"]) if event["level"] != "info"]
        summary = {name: job[name] for name in ("device", "precision", "cuda_graphs", "examples_per_second")}
        is_passed = job["device"] == self.device_type and job["cuda_graphs"] == self.has_gpu
        return summary | {"warnings": warnings, "passed": is_passed}

    def predict(self, family: str, model: str, texts: list[str]) -> list[str]:
        task_name = FAMILY_TASKS[family]
        options = {} if task_name == "classification" else {"max_tokens": 8}
        try:
            response = self.client.call(_ROUTES[task_name], model, texts, **options)
        except Exception as error:
            error.add_note(self.read_log())
            raise
        return [format_prediction(result).strip() for result in response["data"]]

    def measure_accuracy(self, family: str, model: str) -> float:
        texts, targets = zip(*_generate_pairs(12, 1), strict=True)
        return _compute_match_fraction(self.predict(family, model, list(texts)), list(targets))

    def kill_job_processes(self) -> int:
        """Send SIGKILL to the children of this service's launchers, and return their number."""
        processes = [
            child for launcher in psutil.Process(self._process.pid).children() for child in launcher.children()
        ]
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        return len(processes)


def _compute_match_fraction(outputs: list[str], expected_outputs: list[str]) -> float:
    return sum(output == expected for output, expected in zip(outputs, expected_outputs, strict=True)) / len(outputs)


def check_job(service: ServiceFixture, family: str) -> Json:
    """Check that a job succeeds, and that the served model has learned the data."""
    summary = service.describe_job(service.train_once(family))
    accuracy = service.measure_accuracy(family, f"tuned-{family}")
    return summary | {"accuracy": accuracy, "passed": summary["passed"] and accuracy > 0.7}


def _run_until_checkpoint(service: ServiceFixture) -> tuple[str, int]:
    """Return the id of a running job and the step of its checkpoint. Retry with more steps if it ends before one."""

    def get_checkpoint_step() -> int | None:
        """Return -1 if the job has ended."""
        checkpoints = service.client.request("GET", f"{JOBS_PATH}/{job_id}/checkpoints")["data"]
        if service.client.request("GET", f"{JOBS_PATH}/{job_id}")["finished_at"]:
            return -1
        return checkpoints[0]["step_number"] if checkpoints else None

    step_count = 4000 if service.has_gpu else 600
    while step_count < _MAX_STEP_COUNT:
        job_id = service.submit_job("bert", "resumed", step_count)
        checkpoint_step = _wait_until(get_checkpoint_step)
        if checkpoint_step and checkpoint_step > 0:
            return job_id, checkpoint_step
        service.wait_for_success(job_id)
        step_count *= 3
    raise RuntimeError(f"No job of fewer than {_MAX_STEP_COUNT} steps wrote a checkpoint.")


def check_kill_and_resume(service: ServiceFixture) -> Json:
    """Check that a job whose process is killed resumes from its checkpoint and succeeds."""
    job_id, checkpoint_step = _run_until_checkpoint(service)
    killed_count = service.kill_job_processes()
    summary = service.describe_job(service.wait_for_success(job_id))
    has_resumed = any("resumes from its checkpoint" in event["message"] for event in service.list_events(job_id))
    accuracy = service.measure_accuracy("bert", "resumed")
    return summary | {
        "checkpoint_step": checkpoint_step,
        "has_resumed": has_resumed,
        "accuracy": accuracy,
        "passed": summary["passed"] and killed_count > 0 and has_resumed and accuracy > 0.7,
    }


def check_concurrent_calls(service: ServiceFixture) -> Json:
    """Check that concurrent calls to three bases return what sequential calls do, and that no graph fell back."""
    families = ("bert", "gpt2", "t5")
    for family in families:
        service.train_once(family)
    calls = [(family, text) for text, _ in _generate_pairs(8, 2) for family in families]
    repeat_count = 3 if service.is_small else 40

    def send_call(call: tuple[str, str]) -> str:
        family, text = call
        return service.predict(family, f"tuned-{family}", [text])[0]

    expected_outputs = list(map(send_call, calls))
    start_time = time.perf_counter()
    with ThreadPoolExecutor(8 if service.is_small else 64) as pool:
        outputs = list(pool.map(send_call, calls * repeat_count))
    calls_per_second = len(outputs) / (time.perf_counter() - start_time)
    match_fraction = _compute_match_fraction(outputs, expected_outputs * repeat_count)
    metric_families = text_string_to_metric_families(service.client.request("GET", "/metrics"))
    metrics = {sample.name: sample.value for family in metric_families for sample in family.samples}
    graph_count = metrics["finetune_cuda_graphs"]
    fallback_count = metrics["finetune_cuda_graph_fallbacks"]
    are_graphs_healthy = (graph_count > 0) == service.has_gpu and fallback_count == 0
    return {
        "calls_per_second": calls_per_second,
        "match_fraction": match_fraction,
        "graph_count": graph_count,
        "fallback_count": fallback_count,
        "passed": are_graphs_healthy and match_fraction >= _MIN_MATCH_FRACTION,
    }


def check_diagnostics(service: ServiceFixture) -> Json:
    """Report what `finetune doctor` shows. It has the reason of any fallback in the earlier checks."""
    report = service.client.get_diagnostics()
    return {"report": report, "passed": report["device"] == service.device_type and not report["error"]}
