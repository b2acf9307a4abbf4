"""The script that every spawned rank runs, by its path: hvdbench need not be installed there."""

import importlib.util
import json
import os
import sys
import traceback
from pathlib import Path


def _import_this_hvdbench() -> None:
    """Its folder's parent stays off the path, as it may hold another Python's NumPy and mpi4py."""
    here = Path(__file__).resolve().parent
    sys.path[:] = [entry for entry in sys.path if entry != str(here)]
    spec = importlib.util.spec_from_file_location("hvdbench", here.parent / "__init__.py")
    assert spec is not None
    sys.modules["hvdbench"] = importlib.util.module_from_spec(spec)


def _bind(cpus: list[int], shares_gpus: bool) -> None:
    """Before any library starts, as a launcher would."""
    names = ("HVDLIB_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK")
    rank = next((int(os.environ[name]) for name in names if name in os.environ), None)
    if cpus and rank is not None:
        os.sched_setaffinity(0, {cpus[rank]})
    if shares_gpus:
        # Every version of NCCL accepts ranks on one GPU if it takes them for different hosts.
        os.environ.update(NCCL_HOSTID=f"rank{rank}", HVDLIB_ALLOW_GPU_SHARING="1")


if __name__ == "__main__":
    try:
        settings = json.loads(sys.argv[1])
        _bind(settings["cpus"], settings["shares_gpus"])
        _import_this_hvdbench()
        from hvdbench._rank.worker import serve

        serve(settings)
    except Exception:
        # An ordinary exit would wait in MPI_Finalize for ranks that are waiting for this one.
        traceback.print_exc()
        os._exit(1)
