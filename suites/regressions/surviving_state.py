"""init, shutdown, init. Importing mpi4py first keeps MPI alive for a subject that would end it."""

from regressions.reproduction import expect, expect_error, reproduction


def total(hvd, rank, **options):
    return hvd.allreduce(rank.tensor([rank.number + 1.0]), name="total", op=hvd.Sum, **options)


def restart(hvd, rank, size, **options):
    """No rank shuts down while another works: that race has programs of its own."""
    rank.post(f"idle {rank.number}")
    for peer in range(size):
        rank.fetch(f"idle {peer}")
    hvd.shutdown()
    hvd.init(**options)


WRONG_SET = r"rank 1: got \[5.0\] instead of an error"
FINALISED = "ranks 0, 1: raised HorovodInternalError: the transport has been finalised"


@reproduction(
    2,
    "one life",
    FINALISED,
    wrong={"horovod": r"ranks 0, 1: the job aborted \(called after MPI_FINALIZE\)"},
)
def init_after_shutdown(hvd, rank):
    """Cause: shutdown finalises MPI, which a process can initialise only once.

    Right: the second job works like the first.
    """
    hvd.init()
    expect(total(hvd, rank), [3])
    restart(hvd, rank, 2)
    expect(total(hvd, rank), [3])


@reproduction(2, "one life", FINALISED, mpi4py_first=True)
def init_after_shutdown_with_mpi4py(hvd, rank):
    """The same program, in a process where mpi4py owns MPI."""
    init_after_shutdown.program(hvd, rank)


@reproduction(3, "sets by id", WRONG_SET, mpi4py_first=True, wrong={"horovod": WRONG_SET})
def process_set_kept_across_init(hvd, rank):
    """Cause: the object keeps its id, and the next init gives that id to other ranks.

    Right: a ValueError for the old set {0, 1}, not a sum over the new set {1, 2}.
    """
    old, new = hvd.ProcessSet([0, 1]), hvd.ProcessSet([1, 2])
    hvd.init(process_sets=[old])
    restart(hvd, rank, 3, process_sets=[new])
    if rank.number == 1:
        expect_error(ValueError, "process set", lambda: total(hvd, rank, process_set=old))
    if rank.number != 0:
        expect(total(hvd, rank, process_set=new), [5])


@reproduction(3, "sets survive", r"ranks 0, 1, 2: raised .* \[0, 1\] exists", mpi4py_first=True)
def process_set_added_again_after_init(hvd, rank):
    """Cause: the table of process sets outlives shutdown, so an old set blocks its successor.

    Right: the same ranks can be added again, get the first id and work.
    """
    hvd.init()
    hvd.add_process_set(hvd.ProcessSet([1, 2]))
    hvd.add_process_set(hvd.ProcessSet([0, 1]))
    restart(hvd, rank, 3)
    pair = hvd.add_process_set(hvd.ProcessSet([0, 1]))
    expect(pair.process_set_id, 1)
    if rank.number < 2:
        expect(total(hvd, rank, process_set=pair), [3])
