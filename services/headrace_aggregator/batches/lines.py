"""A row's line in the output file or the error file."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import msgspec

from headrace.batches import BATCH_ID, Batch
from headrace.files import StoreError
from headrace.messages import Request, Result, encode
from headrace.protocols.openai.errors import error_body
from headrace.protocols.openai.reply import CompletionReply, failure
from headrace.requests.errors import EXPECTED, ApiError
from headrace.requests.models import Models

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Line:
    number: int  # of the row's line in the input
    failed: bool
    text: bytes

    def packed(self) -> bytes:
        """Encode the line as Redis and the parts hold it."""
        return b"%d %d %s" % (self.number, self.failed, self.text)

    @classmethod
    def unpacked(cls, data: bytes) -> "Line":
        number, failed, text = data.split(b" ", 2)
        return cls(int(number), failed == b"1", text)


def row_uid(batch: Batch, number: int) -> str:
    return f"{batch.id.removeprefix(BATCH_ID)}-{number}"


@contextmanager
def contained(batch: Batch, number: int) -> Iterator[None]:
    """Makes an unforeseen error the row's own. It would come again with each try, and hold up all the other rows."""
    try:
        yield
    except (*EXPECTED, StoreError):
        raise
    except Exception as error:
        log.error("line %d of %s failed with %s", number, batch.id, type(error).__name__)
        log.debug("the cause of that failure", exc_info=True)
        raise ApiError(500, f"the aggregator failed with {type(error).__name__}", code="internal_error") from None


async def answered(
    batch: Batch, stop: str | None, outcome: str, request: Request, answer: Result, models: Models
) -> Line:
    number, custom_id = request.edge["row"]
    if outcome == "completed":
        try:
            with contained(batch, number):
                body = msgspec.Raw(await (await CompletionReply.of(request, models)).whole(answer))
        except ApiError as cause:
            return refused(batch, number, custom_id, cause, request.id)
        return _line(batch, number, custom_id, {"status_code": 200, "request_id": request.id, "body": body}, None)
    if outcome == "failed":
        return refused(batch, number, custom_id, failure(answer), request.id)
    if outcome == "expired":
        error = _error(number, "deadline_exceeded", "the row was not answered within its deadline_seconds")
        return _line(batch, number, custom_id, None, error)
    return stopped(batch, stop, number, custom_id)


def refused(batch: Batch, number: int, custom_id: str | None, error: ApiError, request_id: str = "") -> Line:
    """Make the error line of a row, with the reply that the gateway would have given."""
    response = {
        "status_code": error.status,
        "request_id": request_id or row_uid(batch, number),
        "body": error_body(error),
    }
    return _line(batch, number, custom_id, response, _error(number, error.code, str(error), error.param))


def stopped(batch: Batch, stop: str | None, number: int, custom_id: str | None) -> Line:
    if stop == "expired":
        message = f"the batch's completion_window of {batch.completion_window} ended before this row was answered"
        return _line(batch, number, custom_id, None, _error(number, "batch_expired", message))
    message = "the batch was cancelled before this row was answered"
    return _line(batch, number, custom_id, None, _error(number, "batch_cancelled", message))


def _error(number: int, code: str | None, message: str, param: str | None = None) -> dict[str, object]:
    return {"code": code or "invalid_value", "message": message, "param": param, "line": number}


def _line(batch: Batch, number: int, custom_id: str | None, response: object, error: object) -> Line:
    fields = {"id": f"batch_req_{row_uid(batch, number)}", "custom_id": custom_id, "response": response, "error": error}
    return Line(number, error is not None, encode(fields))
