"""Warnings that point at the program's line, however deep in the library they arise."""

import inspect
import os
import warnings

from hvdlib import _native

_libraries: list[str] = []


def add_library(module_file: str) -> None:
    """Errors and warnings then cite the line that called this module or package, not one in it."""
    folder, name = os.path.split(module_file)
    _libraries.append(folder + os.sep if name.startswith("__init__.") else module_file)
    _native.add_library_folder(_libraries[-1])


add_library(os.path.join(os.path.dirname(os.path.dirname(__file__)), "__init__.py"))


def warn_caller(message: str, category: type[Warning] = UserWarning) -> None:
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_code.co_filename.startswith(tuple(_libraries)):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
