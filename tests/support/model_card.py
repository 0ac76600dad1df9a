"""Run the usage example of an exported model card."""

import re


def run_readme(directory, monkeypatch, text, pair=""):
    """Run the Python block of `directory`/model/README.md on `text` and `pair`, and return its global variables."""
    monkeypatch.chdir(directory)
    (code,) = re.findall(r"```python\n(.*?)```", (directory / "model/README.md").read_text(), re.S)
    variables = {}
    exec(re.sub("Your (passage|second text)", pair, code.replace("Your text", text)), variables)
    return variables
