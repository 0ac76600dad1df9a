"""The engine of one loaded base. Each step is: schedule, run, update."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

import torch

from finetune.engine import metrics
from finetune.engine.beam_search import BeamSearchGroup
from finetune.engine.model_runner import DecoderRunner, EncoderRunner, ModelRunner
from finetune.engine.request import EngineRequest, ScheduledItem
from finetune.engine.sampling_options import resolve_options
from finetune.engine.scheduler import DecoderScheduler, EncoderScheduler, Scheduler, SchedulerOutput
from finetune.engine.sequence import SequenceGroup
from finetune.models.base import Backbone, Decoder, Encoder
from finetune.models.loader import estimate_backbone_bytes
from finetune.schemas.inference import SamplingParams
from finetune.tasks.generative import GenerativeTask

logger = logging.getLogger(__name__)


class EngineCore(ABC):
    def __init__(self, backbone: Backbone, scheduler: Scheduler, runner: ModelRunner) -> None:
        self.backbone = backbone
        self.scheduler = scheduler
        self.runner = runner
        self._requests: WeakSet[EngineRequest] = WeakSet()  # including those that have left the queue
        metrics.STEP_RUNNERS.add(runner.step_runner)

    @property
    def has_work(self) -> bool:
        return self.scheduler.has_work

    @property
    def memory_bytes(self) -> int:
        return estimate_backbone_bytes(self.backbone)

    def add_request(self, request: EngineRequest) -> None:
        self._requests.add(request)
        self.scheduler.add_request(request)

    @torch.inference_mode()
    def step(self) -> None:
        for items in self.runner.split_batches(self._schedule().items):
            metrics.BATCH_SIZE.observe(len(items))
            self._run_with_isolation(items)

    def run_to_completion(self, request: EngineRequest) -> list[Any]:
        """Run a request on the calling thread."""
        self.add_request(request)
        while self.has_work:
            self.step()
        return request.future.result()

    def fail_all_requests(self, error: Exception) -> None:
        self.scheduler.reset()
        for request in list(self._requests):
            request.set_error(error)

    def _schedule(self) -> SchedulerOutput:
        return self.scheduler.schedule()

    def _run_with_isolation(self, items: list[ScheduledItem]) -> None:
        """If the batch fails, run each request alone, so that only the one that causes the error fails."""
        try:
            outputs = self.runner.execute(items)
        except Exception as error:
            requests = dict.fromkeys(scheduled.request for scheduled in items)
            if len(requests) == 1:
                logger.exception("A request failed")
                self._fail_items(items, error)
                return
        else:
            self._update_items(items, outputs)
            return
        for request in requests:
            self._run_with_isolation([scheduled for scheduled in items if scheduled.request is request])

    def _fail_items(self, items: list[ScheduledItem], error: Exception) -> None:
        items[0].request.set_error(error)

    @abstractmethod
    def _update_items(self, items: list[ScheduledItem], outputs: list[Any]) -> None: ...


class EncoderCore(EngineCore):
    def __init__(self, backbone: Encoder) -> None:
        super().__init__(backbone, EncoderScheduler(backbone.backend.limits), EncoderRunner(backbone))

    def _update_items(self, items: list[ScheduledItem], outputs: list[Any]) -> None:
        for (request, item_index, _), output in zip(items, outputs, strict=True):
            request.set_item_result(item_index, output)


class DecoderCore(EngineCore):
    scheduler: DecoderScheduler
    runner: DecoderRunner

    def __init__(self, backbone: Decoder) -> None:
        runner = DecoderRunner(backbone)
        super().__init__(backbone, DecoderScheduler(backbone.backend.limits, runner.kv_cache.block_count), runner)

    @property
    def memory_bytes(self) -> int:
        return super().memory_bytes + self.runner.kv_cache.size_bytes

    def _schedule(self) -> SchedulerOutput:
        output = self.scheduler.schedule()
        if output.block_copies:
            self.runner.kv_cache.copy_blocks(output.block_copies)
        return output

    def _fail_items(self, items: list[ScheduledItem], error: Exception) -> None:
        super()._fail_items(items, error)
        get_block_ids = self.scheduler.block_manager.get_block_ids
        self.runner.kv_cache.clear_blocks([block for scheduled in items for block in get_block_ids(scheduled.item)])

    def _update_items(self, items: list[ScheduledItem], outputs: list[Any]) -> None:
        for (request, item_index, group), output in zip(items, outputs, strict=True):
            try:
                group.append_step_output(output)
            except Exception as error:  # a streaming callback, for example
                request.set_error(error)
            if group.output:
                request.set_item_result(item_index, group.output)


def create_engine_core(backbone: Backbone) -> EngineCore:
    if isinstance(backbone, Decoder):
        return DecoderCore(backbone)
    assert isinstance(backbone, Encoder)
    return EncoderCore(backbone)


def create_sequence_group(
    task: GenerativeTask,
    backbone: Decoder,
    source: list[int],
    params: SamplingParams,
    on_text: Callable[[str], None] | None = None,
) -> SequenceGroup:
    """Create the item that generates a text from `source`. `on_text` gets each new piece, on the engine's thread."""
    prompt = task.build_prompt(backbone, source)
    options = resolve_options(task.spec, params, len(prompt), backbone.get_position_limit(backbone.config))
    group_class = BeamSearchGroup if options.num_beams > 1 else SequenceGroup
    return group_class(task, source, prompt, options, backbone.has_encoder, on_text)
