"""CTranslate2 and ONNX Runtime on merged int8 models, in process, each in the fastest of several configurations."""

import json
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any

import ctranslate2
import numpy as np
import onnxruntime
import torch
import transformers as hf

from benchmarks.load_generator import LoadStats
from finetune.system_resources import count_usable_cores

Predictor = Callable[[list[str]], list[str]]

_CTRANSLATE2_CLASSES = {"classification": "Encoder", "generation": "Generator", "summarization": "Translator"}


class PeerEngines:
    """The peer engines for one unzipped merged export. Converted models are cached in `export_directory`."""

    def __init__(self, export_directory: Path) -> None:
        self.export_directory = export_directory
        self.ctranslate2_directory = export_directory / "ct2"
        self.onnx_path = export_directory / "int8.onnx"
        self.spec = json.loads((export_directory / "finetune.json").read_bytes())["spec"]
        self.tokenizer = hf.AutoTokenizer.from_pretrained(export_directory)
        self.loaders = {"CTranslate2": self.load_ctranslate2}
        if not self.ctranslate2_directory.exists():
            converter = ctranslate2.converters.TransformersConverter(str(export_directory))
            converter.convert(str(self.ctranslate2_directory), quantization="int8")
        if self.spec["labels"]:
            model = hf.AutoModelForSequenceClassification.from_pretrained(export_directory, attn_implementation="eager")
            # The exported pooler weight is diagonal, so it folds into the classifier.
            self.head_weight = (model.classifier.weight * model.bert.pooler.dense.weight.diagonal()).numpy(force=True)
            self.head_bias = model.classifier.bias.numpy(force=True)
            self.loaders["ONNX Runtime"] = self.load_onnx_runtime
            if not self.onnx_path.exists():
                self._convert_to_onnx(model)

    def _convert_to_onnx(self, model: Any) -> None:
        from onnxruntime.quantization import quantize_dynamic
        from onnxruntime.transformers.optimizer import optimize_model

        fp32_path = str(self.export_directory / "fp32.onnx")
        input_names = ["input_ids", "attention_mask"]
        example = self.tokenizer(["a b c", "a"], padding=True, return_tensors="pt")
        inputs = tuple(example[name] for name in input_names)
        dynamic_axes = {name: {0: "batch", 1: "tokens"} for name in input_names}
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                model, inputs, fp32_path, input_names=input_names, dynamic_axes=dynamic_axes, dynamo=False
            )
        optimized_model = optimize_model(fp32_path, "bert", model.config.num_attention_heads, model.config.hidden_size)
        optimized_model.save_model_to_file(fp32_path)
        quantize_dynamic(fp32_path, self.onnx_path, extra_options={"DefaultTensorType": 1})

    def _tokenize_texts(self, texts: list[str], **options: Any) -> Any:
        prompts = [self.spec["prefix"] + text + self.spec["suffix"] for text in texts]
        return self.tokenizer(prompts, truncation=True, max_length=self.spec["max_length"], **options)

    def _decode_labels(self, logits: np.ndarray) -> list[str]:
        return [self.spec["labels"][index] for index in logits.argmax(1)]

    def load_onnx_runtime(self, thread_count: int, worker_count: int, length_limits: dict[str, int]) -> Predictor:
        """Load the classifier in ONNX Runtime. The unused parameters keep the signature of load_ctranslate2."""
        session_options = onnxruntime.SessionOptions()
        session_options.intra_op_num_threads = thread_count
        session = onnxruntime.InferenceSession(self.onnx_path, session_options)

        def predict_batch(texts: list[str]) -> list[str]:
            inputs = self._tokenize_texts(texts, padding=True, return_tensors="np", return_token_type_ids=False)
            return self._decode_labels(session.run(None, dict(inputs))[0])

        return predict_batch

    def load_ctranslate2(self, thread_count: int, worker_count: int, length_limits: dict[str, int]) -> Predictor:
        """Load the model in CTranslate2. `length_limits` may set min_tokens and max_tokens."""
        model_class = getattr(ctranslate2, _CTRANSLATE2_CLASSES[self.spec["task"]])
        model = model_class(
            str(self.ctranslate2_directory), compute_type="int8", intra_threads=thread_count, inter_threads=worker_count
        )
        min_tokens = length_limits.get("min_tokens", 0)
        max_tokens = length_limits.get("max_tokens", self.spec["max_tokens"])

        def predict_batch(texts: list[str]) -> list[str]:
            input_ids = self._tokenize_texts(texts).input_ids
            if self.spec["labels"]:
                cls_states = np.asarray(model.forward_batch(input_ids).last_hidden_state)[:, 0]
                return self._decode_labels(cls_states @ self.head_weight.T + self.head_bias)
            tokens = [self.tokenizer.convert_ids_to_tokens(ids) for ids in input_ids]
            if self.spec["task"] == "generation":
                results = model.generate_batch(
                    tokens, min_length=min_tokens, max_length=max_tokens, include_prompt_in_result=False
                )
                return [self.tokenizer.decode(result.sequences_ids[0]).strip() for result in results]
            results = model.translate_batch(
                tokens, beam_size=1, min_decoding_length=min_tokens, max_decoding_length=max_tokens
            )
            return [self.tokenizer.convert_tokens_to_string(result.hypotheses[0]) for result in results]

        return predict_batch

    def measure_engines(
        self, texts: list[str], concurrency: int, model_count: int, length_limits: dict[str, int]
    ) -> dict[str, LoadStats]:
        """Select each engine's fastest configuration on the first texts, then measure it on all of `texts`.

        Return the statistics by configuration name. Requests are spread over `model_count` copies of the model.
        """
        core_count = count_usable_cores()
        tuning_texts = texts[: min(max(concurrency, len(texts) // 8), 256)]
        thread_layouts = [(core_count, 1)] if concurrency == 1 else [(core_count, 1), (1, core_count)]
        batch_sizes = [8, 32] if concurrency // model_count > 8 else [8]
        results = {}
        for engine_name, load_model in self.loaders.items():
            configurations = {}
            for thread_count, worker_count in thread_layouts:
                predictors = [load_model(thread_count, worker_count, length_limits) for _ in range(model_count)]
                for predictor in predictors:
                    predictor(["warm up"])
                for batch_size in batch_sizes:
                    name = f"{engine_name}, {worker_count} x {thread_count} threads, batch {batch_size}"
                    configurations[name] = partial(_simulate_load, predictors, worker_count, batch_size, concurrency)
            fastest_name = max(configurations, key=lambda name: configurations[name](tuning_texts).throughput)
            results[fastest_name] = configurations[fastest_name](texts)
        return results


def _simulate_load(
    predictors: list[Predictor], worker_count: int, batch_size: int, concurrency: int, texts: list[str]
) -> LoadStats:
    """Run `texts` in rounds of `concurrency` simultaneous requests, batched by model and by length."""
    latencies = []
    start_time = time.perf_counter()
    with ThreadPoolExecutor(worker_count) as pool:
        for round_texts in batched(texts, concurrency):
            arrival_time = time.perf_counter()
            futures = []
            for model_index, predictor in enumerate(predictors):
                model_texts = sorted(round_texts[model_index :: len(predictors)], key=len, reverse=True)
                futures += [pool.submit(predictor, list(batch)) for batch in batched(model_texts, batch_size)]
            for future in futures:
                latencies += [time.perf_counter() - arrival_time for _ in future.result()]
    return LoadStats(len(texts), time.perf_counter() - start_time, latencies)
