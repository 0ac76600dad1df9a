"""The inference service, which resolves and loads models, tokenizes inputs and submits them to the engine."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from contextvars import ContextVar
from functools import partial
from itertools import islice
from typing import Any

from finetune.data.examples import Input
from finetune.engine import metrics
from finetune.engine.core import EngineCore, create_engine_core, create_sequence_group
from finetune.engine.engine import Engine, Submission
from finetune.engine.request import EngineRequest
from finetune.engine.sequence import CompletionOutput, SequenceGroup
from finetune.errors import Busy, InvalidInput, NotFound
from finetune.models.base import Decoder
from finetune.ops.compute import ComputeConfig
from finetune.ops.device import select_compute
from finetune.registry.artifact import Artifact
from finetune.registry.versions import Registry
from finetune.schemas import Json
from finetune.schemas.inference import (
    MAX_REQUEST_TOKENS,
    GenerateRequest,
    InferenceRequest,
    PredictRequest,
    SamplingParams,
)
from finetune.schemas.jobs import BaseModelRef
from finetune.serving.loaded_model import LoadedModel, build_predictions, validate_predict_request
from finetune.serving.model_cache import ModelCache
from finetune.store.model_references import format_version_id
from finetune.store.tables import Version
from finetune.system_resources import release_free_memory
from finetune.tasks import TASKS
from finetune.tasks.base import Task
from finetune.tasks.encoder import EncoderTask
from finetune.tasks.generative import GenerativeTask
from finetune.tasks.windowing import EncodedExample
from finetune.thread_pools import run_text_task

# Up to these sizes, running on the event loop is faster than waking a worker thread.
_MAX_INLINE_CHARACTERS = 5000
_MAX_INLINE_ITEMS = 32

# Whether the current request may trigger the download of a base model.
is_download_allowed: ContextVar[bool] = ContextVar("is_download_allowed", default=True)


def _is_small(items: list[Input]) -> bool:
    return len(items) <= _MAX_INLINE_ITEMS and sum(item.character_count for item in items) <= _MAX_INLINE_CHARACTERS


async def run_in_new_thread[Result](function: Callable[[], Result]) -> Result:
    """Run `function` in a thread that exits afterwards.

    OpenMP keeps a thread team for every live thread that has run a parallel region, and extra teams slow the engine.
    """
    executor = ThreadPoolExecutor(1, "loader")
    future = asyncio.wrap_future(executor.submit(function))
    executor.shutdown(wait=False)
    return await future


async def _run_inline_or_offload[Result](is_small: bool, function: Callable[..., Result], *arguments: Any) -> Result:
    return function(*arguments) if is_small else await run_text_task(function, *arguments)


class InferenceService:
    """Serves inference requests from one event loop.

    `memory_budget` is the size of the model cache in bytes. Requests beyond `max_requests` in flight raise `Busy`.
    """

    def __init__(self, registry: Registry, memory_budget: int, max_requests: int) -> None:
        self._registry = registry
        self.max_requests = max_requests
        self._active_request_count = 0
        self.cache = ModelCache(memory_budget, release_free_memory)
        self.engine = Engine()
        self._submissions: list[Submission] = []
        # The first `select_compute` call compiles the kernels, so make it before a request has to wait for it.
        self._warmup_thread = threading.Thread(target=select_compute, args=["int8"], name="warm-up", daemon=True)
        self._warmup_thread.start()
        metrics.REQUESTS_WAITING.set_function(lambda: self._active_request_count)
        metrics.LOADED_BYTES.set_function(lambda: self.cache.size_bytes)

    @property
    def is_warm(self) -> bool:
        return not self._warmup_thread.is_alive()

    def close(self) -> None:
        self.engine.close()

    async def _resolve_model(self, reference: str) -> Version | BaseModelRef:
        if version := self._registry.get_cached_version(reference):
            return version
        return await asyncio.to_thread(self._registry.resolve_model, reference)

    async def resolve_route(self, reference: str) -> tuple[str, str]:
        """Return the model id that `reference` currently resolves to, and the route of its task."""
        model = await self._resolve_model(reference)
        model_id = model.id if isinstance(model, BaseModelRef) else format_version_id(model)
        return model_id, TASKS[self._registry.get_task_name(model)].route

    async def predict_batch(self, request: PredictRequest, route: str) -> Json:
        """Run an encoder model on the request's inputs and return the response body."""
        predictions: list[Json] = []
        token_count = 0
        async with self._admit_request(request, route) as (loaded, items):
            task = loaded.task
            assert isinstance(task, EncoderTask)
            validate_predict_request(loaded.id, task, request, items)
            for chunk in loaded.split_into_chunks(items):
                is_small = _is_small(chunk)
                examples, flags = await _run_inline_or_offload(is_small, loaded.tokenize, chunk, request)
                windows = [window for example in examples for window in task.get_windows(example)]
                outputs = await self._submit_to_engine(loaded, windows)
                inputs = zip(chunk, examples, flags, strict=True)
                predictions += await _run_inline_or_offload(is_small, build_predictions, task, request, inputs, outputs)
                token_count += sum(len(example.source) for example in examples)
        return loaded.build_response(predictions, token_count, 0)

    async def generate_text(
        self, request: GenerateRequest, route: str, on_delta: Callable[[Json], None] | None = None
    ) -> Json:
        """Generate text for the request's inputs and return the response body.

        `on_delta` is called on the engine's thread with a partial response for each new text delta.
        """
        examples: list[EncodedExample] = []
        flags: list[Json] = []
        token_count = 0
        async with self._admit_request(request, route) as (loaded, items):
            for chunk in loaded.split_into_chunks(items):
                is_small = _is_small(chunk)
                chunk_examples, chunk_flags = await _run_inline_or_offload(is_small, loaded.tokenize, chunk, request)
                examples += chunk_examples
                flags += chunk_flags
                token_count += sum(len(example.source) for example in chunk_examples)
                if token_count > MAX_REQUEST_TOKENS:
                    message = f"The inputs have over {MAX_REQUEST_TOKENS:,} tokens. Send them in parts."
                    raise InvalidInput(message, "input")
            sources = await self._reduce_long_inputs(loaded, examples, request)
            outputs = await self._generate_sequences(loaded, sources, request, on_delta)
        results = [
            {"text": output.text, "finish_reason": output.finish_reason} | result_flags
            for output, result_flags in zip(outputs, flags, strict=True)
        ]
        return loaded.build_response(results, token_count, sum(output.token_count for output in outputs))

    async def _reduce_long_inputs(
        self, loaded: LoadedModel, examples: list[EncodedExample], sampling_params: SamplingParams
    ) -> list[list[int]]:
        """Return one token sequence per example, each within the model's length limit.

        If the task `reduces_long_inputs`, a longer input is repeatedly replaced by the joined summaries of its windows,
        and is truncated if that does not reduce the window count. Other tasks reject it.
        """
        task = loaded.task
        assert isinstance(task, GenerativeTask)
        examples = list(examples)
        while windows_by_index := {
            index: example.split_windows() for index, example in enumerate(examples) if len(example.window_layouts) > 1
        }:
            if not task.reduces_long_inputs:
                message = f"Input {min(windows_by_index)} is over this model's limit of {task.spec.max_length} tokens."
                raise InvalidInput(f"{message} Send it in parts, or set long_text to truncate.", "input")
            sources = [token_ids for windows in windows_by_index.values() for token_ids, _ in windows]
            window_params = task.get_window_sampling_params(sampling_params)
            summaries = iter(await self._generate_sequences(loaded, sources, window_params))
            for index, windows in windows_by_index.items():
                combined_summary = Input(" ".join(summary.text for summary in islice(summaries, len(windows))))
                (reduced,) = await run_text_task(task.encode_inputs, [combined_summary])
                if len(reduced.window_layouts) >= len(windows):
                    reduced = task.encode_inputs([combined_summary], use_windows=False)[0]
                examples[index] = reduced
        return [example.source for example in examples]

    async def _generate_sequences(
        self,
        loaded: LoadedModel,
        sources: list[list[int]],
        sampling_params: SamplingParams,
        on_delta: Callable[[Json], None] | None = None,
    ) -> list[CompletionOutput]:
        task = loaded.task
        backbone = loaded.model.backbone
        assert isinstance(task, GenerativeTask) and isinstance(backbone, Decoder)

        def emit_delta(index: int, text: str) -> None:
            assert on_delta
            on_delta(loaded.build_envelope([{"index": index, "finish_reason": None, "text": text}]))

        def create_groups() -> list[SequenceGroup]:
            groups = []
            for index, source in enumerate(sources):
                on_text = partial(emit_delta, index) if on_delta else None
                groups.append(create_sequence_group(task, backbone, source, sampling_params, on_text))
            return groups

        sequence_groups = await _run_inline_or_offload(len(sources) <= _MAX_INLINE_ITEMS, create_groups)
        return await self._submit_to_engine(loaded, sequence_groups)

    async def _submit_to_engine(self, loaded: LoadedModel, items: list[Any]) -> list[Any]:
        engine_request = EngineRequest(loaded.model, items)
        if not self._submissions:
            asyncio.get_running_loop().call_soon(self._flush_submissions)
        self._submissions.append((loaded.core, engine_request))
        return await asyncio.wrap_future(engine_request.future)

    def _flush_submissions(self) -> None:
        """Submit the requests of one event loop iteration together, so that they share a step and a thread wakeup."""
        self.engine.submit(self._submissions)
        self._submissions = []

    @asynccontextmanager
    async def _admit_request(
        self, request: InferenceRequest, route: str
    ) -> AsyncIterator[tuple[LoadedModel, list[Input]]]:
        """Count the request against `max_requests`, pin its model in the cache, and yield it with the parsed inputs."""
        if self._active_request_count >= self.max_requests:
            raise Busy(f"{self._active_request_count} requests are already waiting. Try again shortly.")
        self._active_request_count += 1
        try:
            model = await self._resolve_model(request.model)
            cache_key = (model.revision, route) if isinstance(model, BaseModelRef) else format_version_id(model)
            if cache_key not in self.cache:
                await asyncio.to_thread(self._check_loadable, model)
            async with self.cache.acquire(cache_key, partial(self._load_model, model, route)) as loaded:
                definition = loaded.task.definition
                if definition.route != route:
                    message = f"{loaded.id} is a {definition.name} model. Call it at /v1/{definition.route}."
                    raise InvalidInput(message, "model")
                is_small = len(request.items) <= _MAX_INLINE_ITEMS
                yield loaded, await _run_inline_or_offload(is_small, loaded.parse_inputs, request)
        finally:
            self._active_request_count -= 1

    def _check_loadable(self, model: Version | BaseModelRef) -> None:
        """Before any download, reject an encoder base with no head, and a base that the caller may not download."""
        if isinstance(model, BaseModelRef) and not TASKS[self._registry.get_task_name(model)].is_generative:
            raise InvalidInput(f"{model.id} is a base with no labels yet. Fine-tune it first.", "model")
        base = self._registry.get_required_base(model)
        if base and not is_download_allowed.get() and not self._registry.base_models.is_complete(base):
            message = f"{base.id} is not stored here, and an inference key cannot download it."
            raise NotFound(f"{message} Store it with `finetune pull`.", "model")

    async def _load_model(
        self, model: Version | BaseModelRef, route: str, exit_stack: AsyncExitStack
    ) -> tuple[LoadedModel, int]:
        """Load `model` and return it with the size of its adapter in bytes.

        The backbone is a separate, shared cache entry, which `exit_stack` pins until this model is evicted.
        """
        try:
            artifact = await run_in_new_thread(partial(self._registry.fetch_artifact, model))
            task = await run_in_new_thread(partial(artifact.load_task, route))
            compute = await run_in_new_thread(artifact.select_compute)
            core_key = (artifact.weights_directory, compute)
            load_core = partial(self._load_core, artifact, compute, task)
            core = await exit_stack.enter_async_context(self.cache.acquire(core_key, load_core))
            adapted_model = await run_in_new_thread(partial(artifact.load_model, core.backbone))
        except FileNotFoundError:
            if isinstance(model, Version) and not self._registry.find_version(format_version_id(model)):
                raise NotFound(f"{format_version_id(model)} has been deleted.", "model") from None
            raise
        adapter = adapted_model.adapter
        size_bytes = adapter.size_bytes if adapter else 0
        return LoadedModel(artifact.id, task, adapted_model, core), size_bytes

    @staticmethod
    async def _load_core(
        artifact: Artifact, compute: ComputeConfig, task: Task, _: AsyncExitStack
    ) -> tuple[EngineCore, int]:
        core = await run_in_new_thread(lambda: create_engine_core(artifact.load_backbone(compute, task.tokenizer)))
        return core, core.memory_bytes
