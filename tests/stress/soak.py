"""A soak test on loopback: concurrent inference on several models, uploads, training jobs and alias updates.

python -m tests.stress.soak --minutes 10
"""

import argparse
import random
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import psutil

from tests.support.server import CLASSIFICATION_CSV, FAST_HYPERPARAMETERS, Service

_MEMORY_INTERVAL_COUNT = 5


def _train_version(service, version):
    """Train m:`version` with its own id as a label, so that a prediction identifies the weights that made it."""
    model_id = f"m:{version}"
    content = CLASSIFICATION_CSV.replace(",10", f",{model_id}")
    job = service.train(content, model="tiny-bert", suffix="m", hyperparameters=FAST_HYPERPARAMETERS)
    assert job["fine_tuned_model"] == model_id


def run_soak_test(service, duration_seconds):
    """Run the load, and raise on any 5xx response or incorrect output.

    Return the call count of each operation, and the service's median RSS in MB for each fifth of the run.
    """
    versions = [1, 2]
    for version in versions:
        _train_version(service, version)
    story_job = service.train(
        "Once upon a time.\n" * 9, "story.txt", model="tiny-gpt2", hyperparameters={"max_steps": 2}
    )
    expected_generation = service.generate("story", "Once", max_tokens=8)["data"]
    rss_samples = []

    def classify_texts():
        model = random.choice(["m", f"m:{random.choice(versions)}"])
        response = service.classify(model, ["ten ten 3", "word " * random.randrange(700)])
        assert response["data"][0]["label"] == response["model"]
        assert model in ("m", response["model"])

    def generate_text():
        response = service.generate("story", "Once", max_tokens=8)
        assert response["model"] == story_job["fine_tuned_model"]
        assert response["data"] == expected_generation

    def upload_and_delete_file():
        file_id = service.upload_text(CLASSIFICATION_CSV * random.randrange(1, 400))
        service.request("DELETE", f"/v1/files/{file_id}")
        time.sleep(0.1)

    def update_alias():
        service.request("PUT", "/v1/models/m/aliases/production", json={"version": random.choice(versions)})
        rss_samples.append(psutil.Process(service.process.pid).memory_info().rss >> 20)
        time.sleep(0.1)

    def train_next_version():
        version = len(versions) + 1
        _train_version(service, version)
        versions.append(version)

    deadline = time.monotonic() + duration_seconds

    def repeat_operation(operation):
        counts = Counter()
        while time.monotonic() < deadline:
            operation()
            counts[operation.__name__] += 1
        return counts

    operations = [*[classify_texts] * 3, generate_text, upload_and_delete_file, update_alias, train_next_version]
    with ThreadPoolExecutor(len(operations)) as pool:
        call_counts = sum(pool.map(repeat_operation, operations), Counter())
    interval_size = len(rss_samples) // _MEMORY_INTERVAL_COUNT
    median_rss = [
        median(rss_samples[index * interval_size : (index + 1) * interval_size])
        for index in range(_MEMORY_INTERVAL_COUNT)
    ]
    return dict(call_counts), median_rss


def main():
    from tests.support.tiny_models import write_tiny_checkpoints

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        model_directory = write_tiny_checkpoints(Path(root, "bases"))
        with Service(Path(root, "home"), model_dir=model_directory) as service:
            call_counts, median_rss = run_soak_test(service, args.minutes * 60)
            print(f"Calls: {call_counts}")
            print(f"Median RSS in each fifth of the run, in MB: {median_rss}")


if __name__ == "__main__":
    main()
