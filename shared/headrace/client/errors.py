"""What the client raises."""


class HeadraceError(Exception):
    """The base of the client's errors. `request_id` names the request that the call was about, if any."""

    def __init__(self, message: str, request_id: str | None = None) -> None:
        super().__init__(message)
        self.request_id = request_id


class ApiError(HeadraceError):
    """The gateway refused, or stayed too busy for as long as the client keeps trying."""

    def __init__(self, message: str, request_id: str | None = None, status: int = 0, code: str | None = None) -> None:
        super().__init__(message, request_id)
        self.status = status
        self.code = code


class Unreachable(HeadraceError):
    """No gateway answered in time. A submission may have been accepted: send it again under `request_id`."""


class StillRunning(HeadraceError, TimeoutError):
    """A wait ran out. The request goes on, and can be waited for again."""
