"""Requests to the Hugging Face Hub. A transient failure raises `Unreachable`, and a permanent one `InvalidInput`."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, HFValidationError, OfflineModeIsEnabled

from finetune.errors import FinetuneError, InvalidInput, Unreachable, is_disk_full
from finetune.schemas.jobs import BaseModelRef

TIMEOUT_SECONDS = 10
_OFFLINE_ADVICE = "On a host with no network, use a home directory prepared with `finetune pull`."
_TOKEN_ADVICE = "set HF_TOKEN in the service's environment to a token that has access to it"


def _translate_error(name: str, error: BaseException) -> FinetuneError:
    """Classify the first Hub response or transport error in the chain of causes."""
    while error.__cause__ and not isinstance(error, HfHubHTTPError | OfflineModeIsEnabled | HFValidationError):
        error = error.__cause__
    not_found = f"{name!r} is not a registered model or a directory under FINETUNE_MODEL_DIR, and"
    if isinstance(error, HFValidationError):
        return InvalidInput(f"{not_found} is not a valid id on the Hugging Face Hub.", "model")
    if isinstance(error, OfflineModeIsEnabled):
        return InvalidInput(f"{name!r} is not stored here, and HF_HUB_OFFLINE is set. {_OFFLINE_ADVICE}", "model")
    if not isinstance(error, HfHubHTTPError):
        cause = f"the Hugging Face Hub is unreachable ({type(error).__name__})"
        return Unreachable(f"{name!r} is not stored here, and {cause}. Try again later. {_OFFLINE_ADVICE}", "model")
    status = error.response.status_code
    if status in (408, 429) or status >= 500:
        cause = f"the Hugging Face Hub returned HTTP {status}"
        return Unreachable(f"{name!r} is not stored here, and {cause}. Try again later.", "model")
    if isinstance(error, GatedRepoError):
        advice = f"Accept its terms on the Hugging Face Hub, and {_TOKEN_ADVICE}."
        return InvalidInput(f"{name!r} is a gated repository (HTTP {status}). {advice}", "model")
    advice = f"Check the name and the revision. If the repository is private, {_TOKEN_ADVICE}."
    return InvalidInput(f"{not_found} could not be found on the Hugging Face Hub (HTTP {status}). {advice}", "model")


@contextmanager
def _translate_errors(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the Hub client's errors share no base class
        if is_disk_full(error) or isinstance(error, PermissionError):
            raise
        raise _translate_error(name, error) from error


def fetch_listing(name: str, revision: str | None) -> tuple[BaseModelRef, dict[str, int | None]]:
    """Return the commit under the repository's current id, and the size of each top-level file."""
    with _translate_errors(name):
        info = hub.model_info(name, revision=revision, timeout=TIMEOUT_SECONDS, files_metadata=True)
    license_name = info.card_data.license if info.card_data else None
    base = BaseModelRef(id=info.id, revision=str(info.sha), license=str(license_name) if license_name else None)
    return base, {file.rfilename: file.size for file in info.siblings or () if "/" not in file.rfilename}


def require_access(base: BaseModelRef, filename: str) -> None:
    """Check access with one HEAD request. A gated repository's listing is public, but its files are not."""
    with _translate_errors(base.id):
        hub.get_hf_file_metadata(hub.hf_hub_url(base.id, filename, revision=base.revision), timeout=TIMEOUT_SECONDS)


def download_files(base: BaseModelRef, filenames: Iterable[str], directory: Path) -> None:
    """Download each file separately, because `snapshot_download` lists the repository with no timeout."""
    for index, filename in enumerate(sorted(filenames, key=lambda name: not name.endswith(".json"))):
        if index == 0:  # `hf_hub_download` would retry an unresponsive Hub for six minutes
            require_access(base, filename)
        with _translate_errors(base.id):
            hub.hf_hub_download(base.id, filename, revision=base.revision, local_dir=directory)
