"""Reads and writes saved_model.pb and saved_model.pbtxt."""

from __future__ import annotations

from pathlib import Path

import tensorflow as tf
from google.protobuf import message, text_format
from tensorflow.core.protobuf import saved_model_pb2

from hvdlib._savedmodel.folders import BINARY, StripError
from hvdlib._savedmodel.graphs import Proto


def read(path: Path) -> Proto:
    model = saved_model_pb2.SavedModel()
    try:
        if path.name == BINARY:
            model.ParseFromString(path.read_bytes())
        else:
            text_format.Parse(path.read_bytes(), model)
    except (message.DecodeError, text_format.ParseError, UnicodeDecodeError) as error:
        raise StripError(f"{path} is damaged or is not a SavedModel: {error}") from error
    if not model.meta_graphs:
        raise StripError(f"{path} is damaged or is not a SavedModel: it holds no graph")
    return model


def write(path: Path, model: Proto) -> None:
    if path.name == BINARY:
        path.write_bytes(model.SerializeToString(deterministic=True))
    else:
        path.write_text(text_format.MessageToString(model), encoding="utf-8")


def renew_fingerprint(folder: Path) -> None:
    """The old one would identify the copy as its source. A model without one stays so."""
    fingerprint = folder / "fingerprint.pb"
    if not fingerprint.exists():
        return
    fingerprint.unlink()
    if not (folder / BINARY).exists():
        return
    try:
        from tensorflow.python.saved_model.fingerprinting_utils import write_fingerprint
    except ImportError as error:
        raise StripError(
            f"TensorFlow {tf.__version__} lacks fingerprinting_utils.write_fingerprint, which "
            "renews the model's fingerprint.pb; strip a copy of the model that has no such file"
        ) from error
    write_fingerprint(str(folder))
