"""Model card templates, and a card for each recommended base model.

The front matter of the base model cards defines the catalog: short names, pinned revisions and defaults.
"""

from collections.abc import Collection
from dataclasses import dataclass
from importlib.resources import files

import yaml


@dataclass(frozen=True)
class CatalogEntry:
    """The front matter of a base model's card."""

    id: str
    short_name: str
    revision: str
    license: str
    task: str  # the default task of the model's architecture
    language: str  # a language code, or "multilingual"
    default: bool = False
    searched: bool = False  # whether a search with no explicit `models` tries it in addition to the default


BASE_MODEL_CATALOG = [
    CatalogEntry(**yaml.safe_load(card.read_text(encoding="utf-8").split("---")[1]))
    for card in sorted(files(__name__).iterdir(), key=lambda card: card.name)
    if card.name.endswith(".md")
]


def get_default_base(tasks: Collection[str], is_english: bool) -> CatalogEntry:
    """Return the default base model of the architecture that supports `tasks`, preferably in the input's language."""
    return max(
        (entry for entry in BASE_MODEL_CATALOG if entry.task in tasks and entry.default),
        key=lambda entry: (entry.language == "en") == is_english,
    )


def list_search_bases(tasks: Collection[str], is_english: bool) -> list[CatalogEntry]:
    """Return the base models for a hyperparameter search, with the default first."""
    default = get_default_base(tasks, is_english)
    others = [
        entry
        for entry in BASE_MODEL_CATALOG
        if entry.task in tasks and entry.searched and entry.language == default.language
    ]
    return [default, *others]
