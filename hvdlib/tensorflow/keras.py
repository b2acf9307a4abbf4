"""Another name for `hvdlib.keras`, since Horovod has `horovod.tensorflow.keras` as well."""

import sys

import hvdlib.keras
from hvdlib.keras import *  # noqa: F403

# Without these, importing a submodule by this name would run its file again.
sys.modules[__name__] = hvdlib.keras
sys.modules[f"{__name__}.callbacks"] = hvdlib.keras.callbacks
sys.modules[f"{__name__}.elastic"] = hvdlib.keras.elastic
