"""Tests of the code examples and the links in the README and the docs.

Every `sh` and `python` block is run. A command that cannot run in a test, such as `docker`, belongs in a `text` block.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from app.settings import Settings
from tests.support.server import Service

REPOSITORY_ROOT = Path(__file__).parent.parent
README_PATH = REPOSITORY_ROOT / "README.md"
DOCS_DIRECTORY = REPOSITORY_ROOT / "docs"
# The deployment guide runs last, because it creates an API key, which every later request would need.
DEPLOYMENT_GUIDE_PATH = DOCS_DIRECTORY / "guides/deploy.md"
# The code in this page shows how to extend the source tree, and does not run alone.
ARCHITECTURE_PATH = DOCS_DIRECTORY / "architecture.md"
# Maps each base model that the examples train, after those of the README, to the tiny checkpoint that replaces it.
TINY_CHECKPOINT_NAMES = {
    "sentence-transformers/all-MiniLM-L12-v2": "tiny-bert",
    "sentence-transformers/all-MiniLM-L6-v2": "tiny-bert",
    "all-MiniLM-L6-v2": "tiny-bert",
    "openai-community/gpt2": "byte-gpt2",
    "SmolLM2-135M-Instruct": "tiny-llama",
    "google/flan-t5-small": "tiny-flan",
}
# Added to each training command after that of the README, since only the README's model has to be accurate.
STEP_LIMIT_FLAG = "--set hyperparameters.max_steps=2"


def find_code_blocks(page_path):
    """Return the language and the code of each runnable block."""
    return re.findall(r"```(sh|python)\n(.*?)```", page_path.read_text(encoding="utf-8"), re.S)


def run_code_blocks(page_path, service, working_directory):
    """Run the page's blocks in order, and return a description of each one that failed."""
    failures = []
    environment = service.environment | {"PATH": f"{service.executable.parent}{os.pathsep}{os.environ['PATH']}"}
    for language, code in find_code_blocks(page_path):
        code = code.replace("127.0.0.1:8000", service.url.removeprefix("http://")).replace("curl -s", "curl -sSf")
        if page_path != README_PATH:
            code = re.sub(r"finetune (train|distil)", rf"\g<0> {STEP_LIMIT_FLAG}", code)
        command = ["sh", "-ec", code] if language == "sh" else [sys.executable, "-c", code]
        result = subprocess.run(command, env=environment, cwd=working_directory, capture_output=True, text=True)
        has_wrong_label = "parcel" in code and "delivery" not in result.stdout
        if result.returncode != 0 or has_wrong_label:
            failures.append(f"{page_path.name}:\n{code}\n{result.stdout}\n{result.stderr}")
    return failures


def list_heading_anchors(page_path):
    """Return the anchors that GitHub generates for the page's headings."""
    headings = re.findall(r"^#+ (.*)", page_path.read_text(encoding="utf-8"), re.M)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_doc_examples_run_in_order_on_one_service(tmp_path, checkpoints):
    shutil.copytree(REPOSITORY_ROOT / "examples", tmp_path / "examples")
    model_directory = tmp_path / "models"
    model_directory.mkdir()
    page_paths = sorted(set(DOCS_DIRECTORY.rglob("*.md")) - {DEPLOYMENT_GUIDE_PATH, ARCHITECTURE_PATH})
    with Service(tmp_path / "home", model_dir=model_directory) as service:
        failures = run_code_blocks(README_PATH, service, tmp_path)
        # The README trains the real base model. From here on, a local directory shadows the Hub model of its name.
        for base_name, checkpoint_name in TINY_CHECKPOINT_NAMES.items():
            shutil.copytree(checkpoints / checkpoint_name, model_directory / base_name)
        for page_path in page_paths:
            failures += run_code_blocks(page_path, service, tmp_path)
        tasks = {model["name"]: model["task"] for model in service.list_models()}
        failures += run_code_blocks(DEPLOYMENT_GUIDE_PATH, service, tmp_path)
    assert not failures, "\n".join(failures)
    expected_tasks = {
        "tickets": "classification",
        "topics": "multilabel",
        "rating": "regression",
        "orders": "token_classification",
        "shipments": "question_answering",
        "descriptions": "generation",
        "support-chat": "generation",
        "complaints": "summarization",
        "english-german": "translation",
    }
    assert {name: tasks.get(name) for name in expected_tasks} == expected_tasks


def test_every_guide_has_runnable_examples_and_a_readme_link():
    readme = README_PATH.read_text(encoding="utf-8")
    for guide_path in (DOCS_DIRECTORY / "guides").glob("*.md"):
        assert find_code_blocks(guide_path), guide_path
        assert f"(docs/guides/{guide_path.name})" in readme


def test_settings_page_lists_every_setting():
    page = (DOCS_DIRECTORY / "settings.md").read_text(encoding="utf-8")
    assert [name for name in Settings.model_fields if f"`FINETUNE_{name.upper()}`" not in page] == []


def test_doc_links_resolve_to_files_and_headings():
    page_paths = [*REPOSITORY_ROOT.glob("*.md"), *DOCS_DIRECTORY.rglob("*.md"), REPOSITORY_ROOT / "examples/README.md"]
    broken_links = []
    for page_path in page_paths:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page_path.read_text(encoding="utf-8")):
            target_path = page_path.parent / (path or page_path.name)
            if not target_path.exists() or (anchor and anchor not in list_heading_anchors(target_path)):
                broken_links.append((page_path.name, path, anchor))
    assert broken_links == []
