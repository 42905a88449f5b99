"""uvicorn's connections, with a limit on how long a client may stall. uvicorn's is between requests."""

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol


class ImpatientConnection(H11Protocol):
    """Closes after `seconds` in which the client neither sends a request nor reads what it was sent."""

    seconds: float = 60
    _deadline: asyncio.TimerHandle | None = None

    def _wait(self, is_waiting: bool) -> None:
        if self._deadline:
            self._deadline.cancel()
        self._deadline = self.loop.call_later(self.seconds, self.transport.abort) if is_waiting else None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._wait(True)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._wait(self.cycle is None or self.cycle.response_complete)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._wait(True)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._wait(False)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._wait(False)
