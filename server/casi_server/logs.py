"""Logs are JSON lines on standard error, so that users' text in them stays text."""

from __future__ import annotations

import logging
import sys

import structlog
from structlog.typing import Processor

_PROCESSORS: list[Processor] = [
    structlog.processors.add_log_level,
    structlog.processors.TimeStamper(fmt="iso"),
    structlog.processors.format_exc_info,
]


def configure(level: str) -> None:
    number = logging.getLevelName(level.upper())
    structlog.configure(
        processors=[*_PROCESSORS, structlog.processors.JSONRenderer()],
        wrapper_class=structlog.make_filtering_bound_logger(number),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
    )
    libraries = logging.StreamHandler()
    libraries.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            structlog.processors.JSONRenderer(), foreign_pre_chain=_PROCESSORS
        )
    )
    logging.basicConfig(handlers=[libraries], level=max(number, logging.WARNING))


def announce(event: str, **fields: object) -> None:
    """Logs whatever the level, for the lines that other programs wait on."""
    unfiltered = structlog.make_filtering_bound_logger(logging.INFO)
    structlog.wrap_logger(None, wrapper_class=unfiltered).info(event, **fields)
