"""The errors that a client is told of. Each protocol's adapter writes them in its own form."""

from collections.abc import Mapping

from headrace.broker import Full, TooLarge, Unavailable
from headrace.broker.records import Conflict
from headrace.messages import Damaged, UnknownFormat

RETRY_SOON = {"Retry-After": "1"}
NO_RETRY = {"x-should-retry": "false"}  # OpenAI's clients otherwise repeat a 409 or a 5xx


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code
        self.headers = dict(headers or {})


def invalid(param: str | None, message: str, code: str = "invalid_value") -> ApiError:
    return ApiError(400, message, param=param, code=code)


def unsupported(param: str, why: str) -> ApiError:
    """Refuse a known field that cannot be honoured, which must never be silently ignored."""
    return invalid(param, f"{param} is not supported {why}", "unsupported_parameter")


def shown(value: object) -> str:
    """A client's value, shortened to be quoted in an error."""
    text = repr(value[:100] if isinstance(value, str | list) else value)
    return text if len(text) <= 80 else text[:77] + "..."


EXPECTED = (ApiError, Conflict, Full, Unavailable, UnknownFormat)  # any other exception is a bug


def as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case Conflict():
            message = f"the id {shown(str(error))} already names a request with another body; choose a new id"
            return ApiError(409, message, param="request_id", code="request_id_conflict", headers=NO_RETRY)
        case TooLarge():
            return ApiError(413, f"{error}, or send a shorter prompt", code="body_too_large")
        case Full():
            return ApiError(429, f"{error}; try again shortly", code="queue_full", headers=RETRY_SOON)
        case Unavailable():  # not its own text, which would reveal Redis's address
            message = "the queue (Redis) is out of reach; try again shortly"
            return ApiError(503, message, code="queue_unavailable", headers=RETRY_SOON)
        case Damaged():
            return ApiError(500, f"{error}; send the request again, under a new id", code="damaged", headers=NO_RETRY)
        case UnknownFormat():
            return ApiError(503, f"{error}; try another gateway", code="unknown_format", headers=RETRY_SOON)
    return ApiError(500, f"the gateway failed with {type(error).__name__}", code="internal_error")
