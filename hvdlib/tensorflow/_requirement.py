"""Imports TensorFlow, or says how to get one that hvdlib can use."""

try:
    import tensorflow as tf
except ModuleNotFoundError as error:
    if error.name != "tensorflow":
        raise
    raise ModuleNotFoundError(
        "hvdlib.tensorflow needs TensorFlow: pip install 'tensorflow>=2.16'", name="tensorflow"
    ) from None

if tuple(map(int, tf.__version__.split(".")[:2])) < (2, 16):
    raise ImportError(
        f"hvdlib.tensorflow needs TensorFlow 2.16 or later, not {tf.__version__}: "
        "pip install 'tensorflow>=2.16'"
    )
