from collections.abc import Callable, Mapping, Sequence
from enum import Enum, IntEnum
from types import FrameType
from typing import Any

import numpy as np
from numpy.typing import NDArray

class Kind(IntEnum):
    ALLREDUCE = 0
    ALLGATHER = 1
    BROADCAST = 2
    ALLTOALL = 3
    REDUCESCATTER = 4
    BARRIER = 5
    JOIN = 6

class Role(IntEnum):
    PROGRAM = 0
    ADAPTER = 1
    SYNC_REQUEST = 2
    TRANSFER = 3

class FailureKind(Enum):
    MISMATCH = 0
    PEER_LOST = 1
    STALL = 2
    ABORTED = 3

class Options:
    nccl_paths: list[str]
    def __init__(
        self,
        *,
        rank: int,
        sockets: Sequence[int],
        simd: str,
        fusion_threshold: int,
        cache_capacity: int,
        compare_sites: bool,
        stall_seconds: tuple[float, float, float],
        oversubscribed: bool,
        main_thread: int,
    ) -> None: ...
    def use_shm(
        self,
        memfd: int,
        pids: Sequence[int],
        heaps: Sequence[int],
        chunk_bytes: int,
        cache_bytes: int,
        shares_cores: bool,
        cma_threshold: int,
        /,
    ) -> None: ...
    def watch_exits(self, sockets: Sequence[int], /) -> None: ...
    def poll_for_peers(self) -> None: ...
    def limit_threads(self, only_thread: int, /) -> None: ...

class MpiLibrary:
    def __init__(
        self,
        *,
        path: str,
        byte: int,
        uint32: int,
        uint64: int,
        float32: int,
        float64: int,
        sum: int,
        in_place: int,
    ) -> None: ...

class GpuMemory:
    def copy_to(self, tensor: object, /) -> None: ...

class Placement: ...

class PlainTensors:
    def is_plain(self, tensor: object, /) -> bool: ...

class Work:
    def done(self) -> bool: ...
    def input_bytes(self) -> int: ...
    def set_handle(self, handle: int, write_back: Callable[[int], None] | None, /) -> None: ...
    def poll(self) -> bool: ...
    def wait(self) -> None: ...
    def result(self) -> Any: ...

class Session:
    def __init__(
        self, options: Options, errors: Mapping[FailureKind, type[Exception]], /
    ) -> None: ...
    def add_shm_set(self, key: int, ranks: Sequence[int], /) -> None: ...
    def add_mpi_set(
        self,
        key: int,
        ranks: Sequence[int],
        index: int,
        library: MpiLibrary,
        job_comm: int,
        tag: int,
        set_comm: int,
        placement: Placement | None,
        /,
    ) -> None: ...
    def add_tcp_set(
        self,
        key: int,
        ranks: Sequence[int],
        placement: Placement | None,
        for_rounds: Sequence[int],
        for_data: Sequence[int],
        /,
    ) -> None: ...
    def reserve_placement(
        self, labels: Sequence[int], local_ranks: Sequence[int], /
    ) -> Placement: ...
    def remove_set(self, key: int, /) -> None: ...
    def run(
        self,
        native_set: object,
        kind: Kind,
        name: str | None,
        inputs: list[object],
        outputs: list[object],
        detail: object,
        originals: Mapping[int, object] | None,
        has_out: bool,
        /,
    ) -> Any: ...
    def submit(
        self,
        native_set: object,
        kind: Kind,
        name: str | None,
        inputs: list[object],
        outputs: list[object],
        detail: object,
        originals: Mapping[int, object] | None,
        has_out: bool,
        /,
    ) -> Work: ...
    def bind_set(self, id: int, key: int, ranks: Sequence[int], index: int, /) -> object: ...
    def reject(self, key: int, /) -> None: ...
    def check_memory(self, layout: object, writes: bool, /) -> None: ...
    def write_timeline_to(self, fd: int, /) -> bool: ...
    def abort(self, how: str, /) -> None: ...
    def shutdown(self, how: str, /) -> None: ...
    def inherited(self) -> bool: ...
    def broken(self) -> bool: ...
    def stalled(self) -> bool: ...
    def status_requests(self) -> int: ...
    def pending_operations(self) -> list[str]: ...

def check_name(name: object, /) -> None: ...
def checked_op(op: object, /) -> int: ...
def checked_factor(factor: object, parameter: str, /) -> float: ...
def check_adasum(kind: Kind, on_global_set: bool, ranks: Sequence[int], /) -> None: ...
def check_output(result: object, out: object, /) -> None: ...
def overwrites(kind: Kind, tensor: object, out: object, /) -> bool: ...
def scattered_shape(shape: Sequence[int], native_set: object, /) -> tuple[int, ...]: ...
def simd_levels() -> list[str]: ...
def checksum(address: int, byte_count: int, /) -> int: ...
def nccl_version(paths: Sequence[str], /) -> int: ...
def plain_arrays(*, to_capsules: bool = False) -> PlainTensors: ...
def plain_torch_tensors(
    *,
    tensor_type: type,
    parameter_type: type,
    exchange: object,
    to_dlpack: Callable[..., Any],
    from_dlpack: Callable[..., Any],
    empty_like: Callable[..., Any],
    is_grad_enabled: Callable[[], bool],
    is_tracing: Callable[[], bool],
    forward_ad: object,
    increment_versions: Callable[..., Any],
) -> PlainTensors: ...
def fast_path(
    general: Callable[..., Any],
    kind: Kind,
    in_place: bool,
    library: PlainTensors,
    parameters: dict[str, object],
    positionals: int,
    /,
) -> Callable[..., Any]: ...
def shared_bytes(count: int, /) -> NDArray[np.uint8]: ...
def heap_descriptor() -> int: ...
def set_sync_request_handler(handler: Callable[[int], bool], /) -> None: ...
def set_observer(observer: Callable[[str], None] | None, /) -> None: ...
def calling_threads() -> list[int]: ...
def limit_finalization() -> None: ...
def add_library_folder(folder: str, /) -> None: ...
def set_stack_describer(describe: Callable[[list[FrameType]], object], /) -> None: ...
def call_site() -> str: ...
def load_tensorflow(library: str, /) -> None: ...
def register_tensorflow_op(
    name: str,
    kind: Kind | None,
    inputs: Sequence[str],
    outputs: Sequence[str],
    attributes: Sequence[str],
    /,
) -> None: ...
def attach_tensorflow(
    session: Session,
    rank: int,
    local_rank: int,
    local_size: int,
    sets: Sequence[tuple[int, int, Sequence[int], int | None]],
    /,
) -> None: ...
def detach_tensorflow() -> None: ...
def set_interrupt_check(check: Callable[[], bool], /) -> None: ...
def watch_interrupts() -> None: ...
def deferring_interrupts(method: Callable[..., None], /) -> Callable[..., None]: ...
