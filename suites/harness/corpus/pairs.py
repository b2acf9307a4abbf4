"""The decorator that makes one function a faulty program and its correct twin."""

import pytest

KINDS = ("collectives", "deadlock", "messages", "requests", "buffering")


def pair(kind, *words):
    """Run the test with `wrong` true, then false.

    `kind` is the class of the mistake, and `words` are what a report of it must contain.
    Runners read both with `ast`, so give them as string literals.
    """
    if kind not in KINDS:
        raise ValueError(f"kind must be one of {KINDS}, not {kind!r}")
    if not 1 <= len(words) <= 3:
        raise ValueError(f"give 1 to 3 words, not {len(words)}")
    return pytest.mark.parametrize("wrong", [True, False], ids=["wrong", "right"])
