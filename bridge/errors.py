"""The errors that cross the link. Elixir raises each as `%NxBridge.Error{reason: ...}`."""

from enum import StrEnum


class Reason(StrEnum):
    """What went wrong, in a form that callers can match on."""

    BAD_REQUEST = "bad_request"
    BAD_PROGRAM = "bad_program"
    BAD_ARGUMENT = "bad_argument"
    BAD_FILE = "bad_file"
    BAD_SHARDING = "bad_sharding"
    UNSUPPORTED = "unsupported"
    UNKNOWN_HANDLE = "unknown_handle"
    LIMIT = "limit"
    VERSION = "version"
    UNAUTHORIZED = "unauthorized"
    PLATFORM = "platform"
    COMPILE = "compile"
    EXECUTION = "execution"
    OUT_OF_MEMORY = "out_of_memory"
    HOOK = "hook"
    TIMEOUT = "timeout"
    INTERNAL = "internal"


class BridgeError(Exception):
    """A failure with a reason and a message that says what to change."""

    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(message)
        self.reason = reason
        self.message = message

    @classmethod
    def of(cls, error: BaseException, reason: Reason = Reason.INTERNAL) -> "BridgeError":
        """Word any exception as ours, without a traceback that would keep its buffers alive."""
        if isinstance(error, BridgeError):
            return cls(error.reason, error.message)
        text = str(error)
        if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in text or "ut of memory" in text:
            return cls(Reason.OUT_OF_MEMORY, text or "out of memory")
        return cls(reason, f"{type(error).__name__}: {text}")
