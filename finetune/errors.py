"""User-facing errors. Each message names the cause and the fix."""

_DISK_FULL_MESSAGES = ("No space left on device", "disk is full", "Disk quota exceeded")
_TORCH_OOM_MESSAGES = ("out of memory", "allocate memory")


class FinetuneError(Exception):
    """The base error, with an HTTP `status`, an error `code` and the request field `param` that caused it."""

    status = 500
    code = "internal_error"

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class InvalidInput(FinetuneError):
    status = 422
    code = "invalid_input"


class NotFound(FinetuneError):
    status = 404
    code = "not_found"


class Conflict(FinetuneError):
    status = 409
    code = "conflict"


class Busy(FinetuneError):
    status = 429
    code = "busy"


class TrainingFailed(FinetuneError):
    code = "training_failed"


class DamagedModel(FinetuneError):
    code = "damaged_model"


class NonFiniteOutput(FinetuneError):
    def __init__(self) -> None:
        super().__init__("The model's output is not finite.")


class Unreachable(FinetuneError):
    status = 503
    code = "unreachable"


class OutOfMemory(TrainingFailed):
    code = "out_of_memory"


class DiskFull(FinetuneError):
    status = 507
    code = "disk_full"

    def __init__(self) -> None:
        super().__init__("The service's disk is full. Delete files or models, or add space, and try again.")


def is_disk_full(error: BaseException | None) -> bool:
    """Return whether `error` was caused by a full disk.

    This matches on the message, because Arrow, safetensors, tokenizers and the database drivers each raise their own
    exception class.
    """
    if isinstance(error, FinetuneError):
        return isinstance(error, DiskFull) or is_disk_full(error.__cause__)
    return any(message in str(error) for message in _DISK_FULL_MESSAGES)


def is_out_of_memory(error: BaseException) -> bool:
    is_torch_oom = isinstance(error, RuntimeError) and any(message in str(error) for message in _TORCH_OOM_MESSAGES)
    return is_torch_oom or isinstance(error, MemoryError)
