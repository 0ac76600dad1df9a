"""Correctness checks on the default device. Each check returns its measurements and a `passed` flag."""

from itertools import cycle
from statistics import mean

import peft
import torch
from torch.nn import functional as F

from benchmarks.gpu.fixtures import ModelFixture, describe_graphs, randomize_adapter
from finetune.models.lora import strip_peft_name
from finetune.schemas import Json, Precision, Tuning
from finetune.schemas.inference import SamplingParams
from finetune.schemas.jobs import BaseModelRef
from finetune.tasks.encoder import EncoderTask
from finetune.tasks.windowing import EncodedExample
from finetune.training.checkpoints import Checkpoint
from finetune.training.trainable_model import TrainableModel

# (maximum relative loss difference, minimum gradient cosine similarity)
_PARITY_TOLERANCES: dict[Precision, tuple[float, float]] = {"fp32": (1e-3, 0.999), "bf16": (0.02, 0.97)}
_LEARNING_RATES: dict[Tuning, float] = {"lora": 1e-3, "full": 1e-4}
_STEP_COUNT = 24
_CHECKPOINT_STEP = 16  # a multiple of the interval at which losses are read
_MAX_GRAPH_LOSS_GAP = 0.01
_MAX_RESUMED_LOSS_GAP = 0.02
_ADAPTER_COUNT = 4
_REQUEST_COUNT = 8
_ROUND_COUNT = 5  # a shape is replayed from its fourth step
# Graphs pad to other sizes, which changes the rounding, and a random model's best tokens are nearly tied.
_MIN_MATCH_FRACTION = 0.9
_DECODING_MODES: dict[str, Json] = {
    "greedy": {},
    "sampling": {"temperature": 0.8, "top_k": 50, "top_p": 0.9, "seed": 7},
    "penalties": {"repetition_penalty": 1.3, "no_repeat_ngram_size": 2},
    "beams": {"num_beams": 3},
}


def combine_results(results: dict[str, Json]) -> Json:
    return results | {"passed": all(result.get("passed", True) for result in results.values())}


def _compute_max_gap(losses: list[float], expected_losses: list[float]) -> float:
    return max(abs(loss / expected - 1) for loss, expected in zip(losses, expected_losses, strict=True))


def _compute_hf_reference(
    fixture: ModelFixture, model: TrainableModel, examples: list[EncodedExample]
) -> tuple[float, torch.Tensor]:
    """Load the adapter of `model` in peft, and return its loss and its flattened gradient in `model.weights` order."""
    adapter_directory = fixture.directory / "adapter"
    model.save(adapter_directory, BaseModelRef(id=fixture.name, revision="", on_hub=False))
    hf_model = peft.PeftModel.from_pretrained(fixture.load_hf_model(), adapter_directory, is_trainable=True)
    inputs = {name: tensor.to(model.backbone.device) for name, tensor in fixture.collate_examples(examples).items()}
    loss = hf_model(**inputs).loss
    loss.backward()
    gradients = {strip_peft_name(name): weight.grad for name, weight in hf_model.named_parameters()}
    return loss.item(), torch.cat([gradients[name].flatten() for name in model.weights])


def check_parity(fixture: ModelFixture) -> Json:
    """Compare the loss and the gradient, in fp32 and bf16, with transformers and peft in fp32."""
    examples = fixture.generate_examples(6)
    results: dict[str, Json] = {}
    reference = None
    for precision, (max_loss_gap, min_cosine) in _PARITY_TOLERANCES.items():
        trainer = fixture.build_trainer(precision)
        model = trainer.trainable_model
        randomize_adapter(model)
        loss = float(trainer.accumulate_gradients(examples)[0])
        if reference is None:
            reference = _compute_hf_reference(fixture, model, examples)
        expected_loss, expected_gradient = reference
        gradient = torch.cat([weight.grad.flatten() for weight in model.weights.values()])
        loss_gap = abs(loss / expected_loss - 1)
        cosine = float(F.cosine_similarity(gradient, expected_gradient, 0))
        results[precision] = {
            "loss_gap": loss_gap,
            "gradient_cosine": cosine,
            "passed": loss_gap < max_loss_gap and cosine > min_cosine,
        }
    return combine_results(results)


def check_graph_training(fixture: ModelFixture, tuning: Tuning) -> Json:
    """Check that in fp32 training under graphs gives the losses of eager training."""
    dataset = fixture.generate_dataset(fixture.batch_size * 2)

    def train_model(use_graphs: bool) -> tuple[list[float], Json]:
        trainer = fixture.build_trainer("fp32", use_graphs, tuning, learning_rate=_LEARNING_RATES[tuning] / 5)
        return trainer.fit(dataset, None, _STEP_COUNT, 0).losses, describe_graphs(trainer.step_runner)

    expected_losses, _ = train_model(use_graphs=False)
    losses, graphs = train_model(use_graphs=True)
    loss_gap = _compute_max_gap(losses, expected_losses)
    # The optimizer's graph alone accounts for fewer than _STEP_COUNT replays.
    has_replayed_backward = graphs["replay_count"] >= _STEP_COUNT
    is_passed = graphs["passed"] and has_replayed_backward and loss_gap < _MAX_GRAPH_LOSS_GAP
    return graphs | {"loss_gap": loss_gap, "passed": is_passed}


def check_learning(fixture: ModelFixture, precision: Precision, tuning: Tuning) -> Json:
    """Check that under graphs the loss decreases, and that a run resumed from a checkpoint has the same losses."""
    dataset = fixture.generate_dataset(fixture.batch_size * 2)
    learning_rate = _LEARNING_RATES[tuning] * (10 if fixture.is_small else 1)
    trainer = fixture.build_trainer(precision, tuning=tuning, learning_rate=learning_rate)
    checkpoints: list[Checkpoint] = []

    def save_checkpoint() -> None:
        if len(trainer.history.losses) == _CHECKPOINT_STEP:
            state, tensors = trainer.build_checkpoint()
            cpu_tensors = {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}
            checkpoints.append(Checkpoint(state, cpu_tensors))

    losses = trainer.fit(dataset, None, _STEP_COUNT, 0, save_checkpoint).losses
    resumed_trainer = fixture.build_trainer(precision, tuning=tuning, learning_rate=learning_rate)
    resumed_trainer.load_checkpoint(checkpoints[0])
    resumed_losses = resumed_trainer.fit(dataset, None, _STEP_COUNT, 0).losses
    final_loss = mean(losses[-3:])
    # The order of GPU reductions is nondeterministic, so the losses are compared with a tolerance.
    resumed_gap = _compute_max_gap(resumed_losses, losses)
    graphs = describe_graphs(trainer.step_runner)
    resumed_graphs = describe_graphs(resumed_trainer.step_runner)
    has_learned = final_loss < 0.95 * losses[0]
    return graphs | {
        "first_loss": losses[0],
        "last_loss": final_loss,
        "resumed_gap": resumed_gap,
        "resumed_fallback_reason": resumed_graphs["fallback_reason"],
        "passed": has_learned and resumed_gap < _MAX_RESUMED_LOSS_GAP and graphs["passed"] and resumed_graphs["passed"],
    }


def _compute_match_fraction(fixture: ModelFixture, outputs: list, expected_outputs: list) -> float:
    pairs = zip(outputs, expected_outputs, strict=True)
    if isinstance(fixture.task, EncoderTask):
        return mean(float(abs(output - expected).max() < 1e-3) for output, expected in pairs)
    return mean(float(output == expected) for output, expected in pairs)


def check_mixed_serving(fixture: ModelFixture) -> Json:
    """Check that in fp32 a batch over several adapters gives the same outputs as running each request alone."""
    engine, models = fixture.build_engine("fp32", False, _ADAPTER_COUNT)
    requests = list(zip(models, fixture.generate_examples(_ADAPTER_COUNT), strict=True))
    batched_outputs = fixture.run_requests(engine, requests)
    single_outputs = [fixture.run_requests(engine, [request])[0] for request in requests]
    match_fraction = _compute_match_fraction(fixture, batched_outputs, single_outputs)
    return {"match_fraction": match_fraction, "passed": match_fraction == 1}


def _run_decoding_modes(fixture: ModelFixture, precision: Precision, use_graphs: bool) -> dict[str, tuple[list, Json]]:
    """Return the outputs and the graph statistics of each decoding mode, on requests that differ in each round."""
    engine, models = fixture.build_engine(precision, use_graphs, _ADAPTER_COUNT)
    step_runner = engine.runner.step_runner
    is_encoder = isinstance(fixture.task, EncoderTask)
    modes = {"classification": {}} if is_encoder else _DECODING_MODES
    examples = fixture.generate_examples(_REQUEST_COUNT)
    token_count = min(fixture.new_token_count, 8)
    results = {}
    for mode, options in modes.items():
        params = SamplingParams(max_tokens=token_count, min_tokens=2, **options)
        initial_replay_count = step_runner.replay_count
        outputs = []
        for index in range(_ROUND_COUNT):
            # A rotation changes each request's position and adapter, and keeps the batch's token count.
            requests = list(zip(cycle(models), examples[index:] + examples[:index]))
            outputs += fixture.run_requests(engine, requests, params)
        graphs = describe_graphs(step_runner)
        graphs["replay_count"] -= initial_replay_count
        graphs["passed"] &= graphs["replay_count"] > 0
        results[mode] = (outputs, graphs)
    return results


def check_graph_serving(fixture: ModelFixture) -> Json:
    """Check that in fp32 graphs give the eager outputs in each decoding mode, and that in bf16 none falls back."""
    expected = _run_decoding_modes(fixture, "fp32", use_graphs=False)
    results = {}
    for mode, (outputs, graphs) in _run_decoding_modes(fixture, "fp32", use_graphs=True).items():
        match_fraction = _compute_match_fraction(fixture, outputs, expected[mode][0])
        is_passed = graphs["passed"] and match_fraction >= _MIN_MATCH_FRACTION
        results[mode] = graphs | {"match_fraction": match_fraction, "passed": is_passed}
    if not fixture.is_small:
        for mode, (_, graphs) in _run_decoding_modes(fixture, "bf16", use_graphs=True).items():
            results[f"{mode}_bf16"] = graphs
    return combine_results(results)
