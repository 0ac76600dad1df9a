"""Translation of request field names in service messages to the flags of the running command."""

import re
from collections.abc import Collection

_FLAGS_BY_FIELD = {
    "columns.target": "--target",
    "columns.text": "--text",
    "columns.text_pair": "--text-pair",
    "hyperparameters.n_epochs": "--epochs",
    "hyperparameters.max_steps": "--max-steps",
    "hyperparameters.learning_rate": "--learning-rate",
    "search.minutes": "--search",
    "training_file": "--file",
    "validation_file": "--validation",
    "unlabelled_file": "--unlabelled",
    "suffix": "--name",
    "allow_lost_labels": "--allow-lost-label",
    "if_not_worse_on": "--if-not-worse-on",
    **{name: f"--{name}" for name in ("task", "model", "tuning", "labels", "base", "against", "name")},
}
_HYPERPARAMETERS = (
    "n_epochs max_steps batch_size learning_rate learning_rate_multiplier warmup_ratio weight_decay max_length "
    "lora_rank"
).split()
_OTHER_FIELDS = "long_text max_tokens min_tokens min_score top_k top_p num_beams include_trained_rows".split()
_DOTTED_FIELD_REGEX = (
    r"columns\.(?:text_pair|text|target)|format\.(?:encoding|delimiter|header|sheet|key|label_separator|decimal)"
    r"|search\.(?:minutes|models|max_trials)|hyperparameters\.[a-z_]+"
)
_SNAKE_CASE_FIELD_REGEX = "|".join(
    name for name in (*_FLAGS_BY_FIELD, *_HYPERPARAMETERS, *_OTHER_FIELDS) if "_" in name
)
# These are also English words, so they match only after "set", in backticks, or as a validation error's prefix.
_WORD_FIELD_REGEX = "|".join(
    [*filter(str.isalpha, _FLAGS_BY_FIELD), "columns", "prefix", "pairs", "precision", "temperature"]
)
_FIELD_PATTERN = re.compile(
    r"""(?<!\w)'[^']*'|"[^"]*\""""  # Quoted user data is left unchanged.
    rf"|(?P<verb>\b[Ss]et )?(?<![\w./-])`?(?P<field>{_DOTTED_FIELD_REGEX}|{_SNAKE_CASE_FIELD_REGEX}"
    rf"|(?:(?<=\b[Ss]et )|(?<=`))(?:{_WORD_FIELD_REGEX})|^(?:{_WORD_FIELD_REGEX})(?=: ))`?(?![\w-]|\.\w)"
    r"(?(verb)(?P<to> to (?:(?P<value>\w+)(?=[.,;]|$))?)?)"
)
_command_flags: set[str] = set()


def set_command_flags(flags: Collection[str]) -> None:
    """Record the running command's flags. A command without --set, such as `jobs follow`, uses those of `train`."""
    _command_flags.clear()
    _command_flags.update(flags if "--set" in flags else _FLAGS_BY_FIELD.values())


def _replace_field(match: re.Match[str]) -> str:
    if not (field := match["field"]):
        return match[0]
    field = f"hyperparameters.{field}" if field in _HYPERPARAMETERS else field
    flag = _FLAGS_BY_FIELD.get(field)
    if flag in _command_flags:
        option = f"{flag} {match['value']}" if match["value"] else flag
    elif field == "training_file":
        option = "FILE"
    elif field == "columns":
        option = "--set columns.text=NAME and --set columns.target=NAME"
    else:
        option = f"--set {field}={match['value'] or 'VALUE'}"
    verb = {"Set ": "Pass ", "set ": "pass "}.get(match["verb"], "")
    return f"{verb}{option}{' with ' if match['to'] and not match['value'] else ''}"


def translate_hints(message: str) -> str:
    """Turn "Set columns.target." into "Pass --target.", and format.sheet into --set format.sheet=VALUE."""
    return _FIELD_PATTERN.sub(_replace_field, message)
