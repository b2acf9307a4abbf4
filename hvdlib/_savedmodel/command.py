"""`hvdlib strip`."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from hvdlib._savedmodel import folders, graphs
from hvdlib._savedmodel.folders import StripError
from hvdlib._savedmodel.graphs import Collective, Proto


def run(source: str, destination: str | None) -> int:
    """The exit status. Without a destination it only lists."""
    try:
        folder = folders.find_source(source)
        if destination is None:
            return _check(source, _read(folder))
        return _strip(folder, folders.find_destination(destination, folder), destination)
    except (StripError, OSError) as error:
        print(f"hvdlib strip: {error}", file=sys.stderr)
        return 2


def _read(folder: Path) -> dict[str, Proto]:
    """Only now is TensorFlow imported, so that a mistyped path is reported at once."""
    if "tensorflow" not in sys.modules:
        # Its start-up notices are about kernels, and none runs here.
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
    try:
        import tensorflow  # noqa: F401
    except ImportError as error:
        raise StripError(f"it needs TensorFlow (pip install tensorflow): {error}") from error
    from hvdlib._savedmodel import files

    return {path.name: files.read(path) for path in folders.model_files(folder)}


def _find_collectives(models: dict[str, Proto]) -> dict[Collective, list[str]]:
    """Every collective, with the reasons why it cannot be removed."""
    from hvdlib._savedmodel import dependencies, single_process

    found: dict[Collective, list[str]] = {}
    for meta_graph in (graph for model in models.values() for graph in model.meta_graphs):
        present = graphs.collectives(meta_graph)
        needed = dependencies.serving_dependencies(meta_graph) if present else {}
        for collective in present:
            reasons = [f"{user} depends on it" for user in needed.get(collective, [])]
            if collective.op not in single_process.REPLACEMENTS:
                reasons.append("this version of hvdlib does not know the op")
            found[collective] = list(dict.fromkeys(found.get(collective, []) + reasons))
    return found


def _count(number: int) -> str:
    return f"{number or 'no'} collective op{'s' * (number != 1)}"


def _listing(found: dict[Collective, list[str]]) -> str:
    return "".join(
        f"  {collective}\n" + "".join(f"    cannot be removed: {reason}\n" for reason in reasons)
        for collective, reasons in found.items()
    )


def _check(source: str, models: dict[str, Proto]) -> int:
    found = _find_collectives(models)
    print(f"{source} holds {_count(len(found))}\n{_listing(found)}", end="")
    return 1 if found else 0


def _strip(source: Path, destination: Path, typed: str) -> int:
    models = _read(source)
    from hvdlib._savedmodel import files, rewrite

    found = _find_collectives(models)
    if refused := {collective: reasons for collective, reasons in found.items() if reasons}:
        headline = f"hvdlib strip: wrote nothing, because of {_count(len(refused))}"
        print(f"{headline}\n{_listing(refused)}", end="", file=sys.stderr)
        return 1
    with folders.draft_copy(source, destination) as draft:
        if found:
            for name, model in models.items():
                for meta_graph in model.meta_graphs:
                    rewrite.replace_collectives(meta_graph)
                files.write(draft / name, model)
            files.renew_fingerprint(draft)
    print(f"wrote {typed}, with {_count(len(found))} replaced\n{_listing(found)}", end="")
    return 0
