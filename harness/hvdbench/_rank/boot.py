"""The script that every spawned rank runs, by its path: hvdbench need not be installed there."""

import importlib.util
import json
import os
import sys
import traceback
from pathlib import Path


def _provide_packages(files: dict[str, str]) -> None:
    """Their folders' parents stay off the path, as they may hold another Python's NumPy."""
    here = Path(__file__).resolve().parent
    sys.path[:] = [entry for entry in sys.path if entry != str(here)]
    for name, file in files.items():
        spec = importlib.util.spec_from_file_location(name, file)
        assert spec is not None
        sys.modules.setdefault(name, importlib.util.module_from_spec(spec))


def _bind(cpus: list[int], shares_gpus: bool) -> None:
    """Before any library starts, as a launcher would."""
    from _hvdbase.launchers import find_launchers

    launchers = find_launchers(os.environ)
    rank = int(os.environ[launchers[0].rank_variable]) if launchers else None
    if cpus and rank is not None:
        os.sched_setaffinity(0, {cpus[rank]})
    if shares_gpus:
        # Every version of NCCL accepts ranks on one GPU if it takes them for different hosts.
        os.environ.update(NCCL_HOSTID=f"rank{rank}", HVDLIB_ALLOW_GPU_SHARING="1")


if __name__ == "__main__":
    try:
        settings = json.loads(sys.argv[1])
        _provide_packages(settings["packages"])
        _bind(settings["cpus"], settings["shares_gpus"])
        from hvdbench._rank.worker import serve

        serve(settings)
    except Exception:
        # An ordinary exit would wait in MPI_Finalize for ranks that are waiting for this one.
        traceback.print_exc()
        os._exit(1)
