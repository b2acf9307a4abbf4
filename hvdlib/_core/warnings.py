"""Warnings that point at the program's line, however deep in the library they arise."""

import inspect
import os
import warnings

from hvdlib import _native

_libraries: list[str] = []


def add_library(module_file: str) -> None:
    """Errors and warnings then cite the line that called this package, not one inside it."""
    _libraries.append(os.path.dirname(module_file) + os.sep)
    _native.add_library_folder(_libraries[-1])


add_library(os.path.dirname(__file__))


def warn_caller(message: str, category: type[Warning] = UserWarning) -> None:
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_code.co_filename.startswith(tuple(_libraries)):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
