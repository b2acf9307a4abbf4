"""Sizes and times as people type them. Each caller adds its own range."""

import math
import re
import unicodedata
from fractions import Fraction

_NUMBER = r"\+?((?:\d+\.?\d*|\.\d+)(?:e[+-]?\d{1,2})?)\s*"
_SIZE_PREFIXES = ("", "k", "m", "g", "t")
_SECONDS_IN = {"": 1, "ms": 1e-3, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}


def _normal(text: str) -> str:
    return re.sub(r"(?<=\d)_(?=\d)", "", unicodedata.normalize("NFKC", text).strip().lower())


def parse_size(text: str) -> Fraction:
    """In bytes, and not rounded. Every prefix is binary, so 1M, 1MB and 1MiB are the same."""
    match = re.fullmatch(_NUMBER + "(?:([kmgt])i?)?(?:b|bytes?)?", _normal(text))
    if match is None:
        raise ValueError(f"{text!r} is not a size; write one as 512, 64k or 1.5MiB")
    return Fraction(match[1]) * (1 << 10 * _SIZE_PREFIXES.index(match[2] or ""))


def format_size(size: int) -> str:
    """An exact form, which `parse_size` reads back."""
    for power in range(len(_SIZE_PREFIXES) - 1, 0, -1):
        if size % 1024**power == 0:
            return f"{size // 1024**power} {_SIZE_PREFIXES[power].upper()}iB"
    return f"{size} B"


def parse_seconds(text: str) -> float:
    """Infinite for the words that mean no limit."""
    if _normal(text) in ("inf", "infinity", "never", "off"):
        return math.inf
    match = re.fullmatch(_NUMBER + f"({'|'.join(_SECONDS_IN)})", _normal(text))
    if match is None:
        raise ValueError(f"{text!r} is not a time; write one as 30, 0.5, 90s, 10m or 2h")
    return float(match[1]) * _SECONDS_IN[match[2]]
