"""Finds the source, checks the destination, and makes a copy that appears whole or not at all."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

BINARY, TEXT = "saved_model.pb", "saved_model.pbtxt"
_KERAS_FILES = (".keras", ".h5", ".hdf5")


class StripError(Exception):
    """Bad input. The message is for the user."""


def _resolve(typed: str) -> Path:
    if not typed:
        raise StripError("a path is empty")
    if "://" in typed:
        raise StripError(f"{typed} is not a local path; strip works on local folders only")
    return Path(os.path.realpath(os.path.expanduser(typed)))


def model_files(folder: Path) -> list[Path]:
    return [folder / name for name in (BINARY, TEXT) if (folder / name).is_file()]


def find_source(typed: str) -> Path:
    """The SavedModel's folder, given that or its saved_model.pb."""
    path = _resolve(typed)
    if not path.exists():
        raise StripError(f"{typed} does not exist")
    if path.is_file() and os.path.basename(typed) in (BINARY, TEXT):
        # The file may be a link into a store of blobs, so the folder is the one that was typed.
        return _resolve(os.path.dirname(typed) or ".")
    if model_files(path):
        return path
    if (path / "saved_model.cpb").exists():
        raise StripError(
            f"{typed} is in the chunked format (saved_model.cpb), which is unsupported"
        )
    if path.suffix in _KERAS_FILES:
        raise StripError(f"{typed} is not a SavedModel: a Keras file holds no graph to strip")
    if not path.is_dir():
        raise StripError(f"{typed} is not a SavedModel, which is a folder with {BINARY} in it")
    inner = [child.name for child in sorted(path.iterdir()) if model_files(child)]
    hint = f"; did you mean {os.path.join(typed, inner[-1])}?" if inner else ""
    raise StripError(f"{typed} is not a SavedModel: it has no {BINARY} or {TEXT}{hint}")


def contents(folder: Path, above: tuple[Path, ...] = ()) -> list[Path]:
    """Everything in the folder, parents first. Links are followed."""
    if folder.resolve() in above:
        raise StripError(f"{folder} is a link to a folder that contains it")
    found = []
    for path in sorted(folder.iterdir()):
        found.append(path)
        if path.is_dir():
            found += contents(path, (*above, folder.resolve()))
        elif not path.is_file():
            raise StripError(f"cannot copy {path}: it is a broken link or a special file")
    return found


def find_destination(typed: str, source: Path) -> Path:
    path = _resolve(typed)
    existing = _nearest_existing(path)
    if not existing.is_dir():
        raise StripError(f"cannot write to {typed}: {existing} exists and is not a folder")
    # Folders are compared by identity, which also sees through mounts and links in the source.
    ours = [source, *filter(Path.is_dir, contents(source))]
    if any(above.samefile(folder) for above in (existing, *existing.parents) for folder in ours):
        raise StripError(f"{typed} is the source or lies in it, and the source is never changed")
    if existing == path and any(path.iterdir()):
        raise StripError(f"{typed} exists and is not empty; remove it or choose another path")
    return path


def _nearest_existing(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if os.path.lexists(folder))


@contextlib.contextmanager
def draft_copy(source: Path, destination: Path) -> Iterator[Path]:
    """A copy without links or the source's permissions, moved into place if the block succeeds."""
    home = _nearest_existing(destination)
    with tempfile.TemporaryDirectory(prefix=".hvdlib-strip-", dir=home) as scratch:
        draft = Path(scratch, "model")
        draft.mkdir()
        for path in contents(source):
            copy = draft / path.relative_to(source)
            if path.is_dir():
                copy.mkdir()
            else:
                shutil.copyfile(path, copy)
        yield draft
        if home != destination:
            destination.parent.mkdir(parents=True, exist_ok=True)
            draft.rename(destination)
            return
        # An empty folder may be a mount or a shell's own, so it is filled rather than replaced.
        # Readers take the model file as the sign that the rest is there.
        for path in sorted(draft.iterdir(), key=lambda path: path.name in (BINARY, TEXT)):
            path.rename(destination / path.name)
