"""All that importing `hvdlib.tensorflow` does to the process."""

from hvdlib._core.module_views import add_common_submodules, add_submodule
from hvdlib.tensorflow import _collectives
from hvdlib.tensorflow._checks import op_order, threads, traced_numbers
from hvdlib.tensorflow._ops import derivatives, op_keys, registration, saving

_ADAPTER = "hvdlib.tensorflow"


def install() -> None:
    # These run again after a failed import and in a reload, so each does its work only once.
    registration.install()
    op_keys.install()
    op_order.install()
    threads.install()
    traced_numbers.install()
    derivatives.install()
    saving.install()

    add_common_submodules(_ADAPTER, _allreduce=_collectives.sum_by_default)
    add_submodule(_ADAPTER, "sync_batch_norm", ["SyncBatchNormalization"])
