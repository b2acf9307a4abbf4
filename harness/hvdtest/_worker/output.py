"""What a rank writes that is meant for the terminal."""

from __future__ import annotations

import contextlib
import io
import logging
from collections.abc import Callable, Iterator

import pytest

from hvdtest._shared import messages as m


class Terminal(io.StringIO):
    """Drops what a rank's terminal reporter writes, until the session ends."""

    _keeps = False
    _shown_on: io.TextIOBase | None = None

    def keep(self) -> None:
        self._keeps = True

    @contextlib.contextmanager
    def shown_on(self, file: io.TextIOBase) -> Iterator[None]:
        self._shown_on = file
        try:
            yield
        finally:
            self._shown_on = None

    def write(self, text: str) -> int:
        if self._shown_on is not None:
            return self._shown_on.write(text)
        return super().write(text) if self._keeps else len(text)


def forward_live_logs(config: pytest.Config, send: Callable[[object], None]) -> None:
    """pytest's handler has the level and the format. Without live logs it is a null handler."""
    handler = getattr(config.pluginmanager.get_plugin("logging-plugin"), "log_cli_handler", None)
    if isinstance(handler, logging.StreamHandler):

        def emit(record: logging.LogRecord) -> None:
            try:
                send(m.Output(handler.format(record)))
            except Exception:
                handler.handleError(record)

        vars(handler)["emit"] = emit
