"""Parameter names, their order and their defaults are those of `horovod.torch`."""

import inspect
import pickle

import pytest

import hvdlib

pytestmark = pytest.mark.ranks(1)

SCALES = "prescale_factor=1.0, postscale_factor=1.0"
ALLREDUCE = f"average=None, name=None, op=None, {SCALES}, process_set=G"
COMPRESSED_ALLREDUCE = ALLREDUCE.replace("op=", "compression=NONE, op=")
REDUCESCATTER = f"name=None, op=0, process_set=G, {SCALES}"
COMPRESSED_REDUCESCATTER = REDUCESCATTER.replace("op=", "compression=NONE, op=")
OUT = "*, out=None"  # Horovod has none.

SIGNATURES = {
    "allreduce": f"tensor, {COMPRESSED_ALLREDUCE}, {OUT}",
    "allreduce_async": f"tensor, {ALLREDUCE}, {OUT}",
    "allreduce_ allreduce_async_": f"tensor, {ALLREDUCE}",
    "grouped_allreduce": f"tensors, {COMPRESSED_ALLREDUCE}",
    "grouped_allreduce_ grouped_allreduce_async grouped_allreduce_async_": f"tensors, {ALLREDUCE}",
    "allgather allgather_async": f"tensor, name=None, process_set=G, {OUT}",
    "grouped_allgather grouped_allgather_async": "tensors, name=None, process_set=G",
    "broadcast broadcast_": "tensor, root_rank, name=None, process_set=G",
    "broadcast_async broadcast_async_": "tensor, root_rank, name=None, process_set=G",
    "alltoall alltoall_async": f"tensor, splits=None, name=None, process_set=G, {OUT}",
    "reducescatter": f"tensor, {COMPRESSED_REDUCESCATTER}, {OUT}",
    "reducescatter_async": f"tensor, {REDUCESCATTER}, {OUT}",
    "grouped_reducescatter": f"tensors, {COMPRESSED_REDUCESCATTER}",
    "grouped_reducescatter_async": f"tensors, {REDUCESCATTER}",
    "poll synchronize": "handle",
    "join": "device=-1",
    "barrier": "process_set=G",
    "broadcast_object": "obj, root_rank=0, name=None, process_set=G",
    # Horovod's has no process_set.
    "allgather_object": "obj, name=None, process_set=G",
    "init": "comm=None, process_sets=None",
    "ProcessSet": "ranks_or_comm",
    "add_process_set remove_process_set": "process_set",
    "start_timeline": "file_path, mark_cycles=False",
    "shutdown is_initialized stop_timeline rank size local_rank local_size": "",
    "cross_rank cross_size is_homogeneous mpi_built mpi_enabled mpi_threads_supported": "",
}


def spelled(parameter):
    if parameter.kind is parameter.KEYWORD_ONLY:
        return f"*, {parameter.name}={parameter.default}"
    assert parameter.kind is parameter.POSITIONAL_OR_KEYWORD
    if parameter.default is parameter.empty:
        return parameter.name
    short = {hvdlib.global_process_set: "G", hvdlib.Compression.none: "NONE"}
    return f"{parameter.name}={short.get(parameter.default, repr(parameter.default))}"


def test_signatures():
    expected = {name: text for names, text in SIGNATURES.items() for name in names.split()}
    actual = {
        name: ", ".join(map(spelled, inspect.signature(getattr(hvdlib, name)).parameters.values()))
        for name in expected
    }
    assert actual == expected


def test_ops_are_horovods_integers():
    names = ["Average", "Sum", "Adasum", "Min", "Max", "Product"]
    assert [getattr(hvdlib, name) for name in names] == [0, 1, 2, 3, 4, 5]


def test_errors_share_a_base_and_survive_pickling():
    assert issubclass(hvdlib.HorovodInternalError, RuntimeError)
    for kind in (hvdlib.MismatchError, hvdlib.PeerLostError, hvdlib.StallError):
        assert issubclass(kind, hvdlib.HorovodInternalError)
        copy = pickle.loads(pickle.dumps(kind("why", [2, 1])))
        assert (type(copy), str(copy), copy.ranks) == (kind, "why", [1, 2])
