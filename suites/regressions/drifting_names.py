"""Operations without a name get one from the library, and ranks must arrive at the same."""

from regressions.reproduction import expect, expect_error, reproduction

DRIFTED = r"ranks 0, 1(, 2)?: hang \(allreduce.noname.1, allreduce.noname.2\)"
SILENT = r"ranks 0, 1: got \[11.0, 11.0\] instead of an error"


def total(hvd, rank, **options):
    return hvd.allreduce(rank.tensor([rank.number + 1.0]), op=hvd.Sum, **options)


def reject_a_call(hvd, rank):
    expect_error(ValueError, "divi|multiple", lambda: hvd.alltoall(rank.tensor([1.0, 2.0, 3.0])))


def rank_0_skips_the_weight(hvd, rank, bias_values, complaint):
    def weight():
        return hvd.allreduce(rank.tensor([1.0, 1.0]), op=hvd.Sum)

    def bias():
        return hvd.allreduce(rank.tensor(bias_values), op=hvd.Sum)

    def step():
        if rank.number != 0:
            expect(weight(), "an error")
        return bias()

    expect_error(hvd.HorovodInternalError, complaint, step)


@reproduction(
    2,
    "one counter",
    "rank 0: hang in 'noname.2'\nrank 1: hang in 'noname.1'",
    wrong={"horovod": DRIFTED},
)
def unnamed_after_a_rejected_call(hvd, rank):
    """Cause: an extra call that rank 0 is refused still uses up a number there.

    Right: the next operation runs.
    """
    hvd.init()
    if rank.number == 0:
        reject_a_call(hvd, rank)
    expect(total(hvd, rank), [3])


@reproduction(
    3,
    "one counter",
    "ranks 0, 1: hang in 'noname.2'\nrank 2: hang in 'noname.1'",
    wrong={"horovod": DRIFTED},
)
def unnamed_after_a_subset_operation(hvd, rank):
    """Cause: all process sets share a counter, so the members of a subset run ahead.

    Right: the next operation of the whole job runs.
    """
    pair = hvd.ProcessSet([0, 1])
    hvd.init(process_sets=[pair])
    if rank.number < 2:
        expect(total(hvd, rank, process_set=pair), [3])
    expect(total(hvd, rank), [6])


@reproduction(
    2,
    "one counter",
    "rank 0: hang in 'noname.2'\nrank 1: hang in 'noname.1'",
    wrong={"horovod": DRIFTED},
)
def named_and_unnamed_in_opposite_order(hvd, rank):
    """Cause: named operations, which may come in any order, advance the counter too.

    Right: both run.
    """
    hvd.init()
    values = {"loss": 1.0, None: 10.0}
    names = list(values) if rank.number == 0 else reversed(values)
    handles = {n: hvd.allreduce_async(rank.tensor([values[n]]), name=n, op=hvd.Sum) for n in names}
    for name, value in values.items():
        expect(hvd.synchronize(handles[name]), [2 * value])


@reproduction(
    2,
    "type as name",
    "rank 0: hang in 'dict'\nrank 1: hang in 'NoneType'",
    wrong={"horovod": r"ranks 0, 1: hang \(broadcast.NoneType.sz, broadcast.dict.sz\)"},
)
def object_broadcast_to_a_placeholder(hvd, rank):
    """Cause: the default name comes from the type of the argument, which only the root has.

    Right: every rank gets the root's object.
    """
    hvd.init()
    expect(hvd.broadcast_object({"epoch": 3} if rank.number == 0 else None), {"epoch": 3})


@reproduction(2, "no call sites", SILENT, wrong={"horovod": DRIFTED})
def call_skipped_after_a_rejection(hvd, rank):
    """Cause: rank 0 handles an error by going on to the bias, while rank 1 is at the weight.

    Right: an error on both ranks.
    """
    hvd.init()
    if rank.number == 0:
        reject_a_call(hvd, rank)
    rank_0_skips_the_weight(hvd, rank, [10.0, 10.0], "call site|out of step")


@reproduction(2, "no checks", SILENT)
def skipped_call_of_another_shape(hvd, rank):
    """Cause: after a skipped call, rank 0's bias has the number of rank 1's weight.

    Right: an error about their shapes on both ranks.
    """
    hvd.init()
    rank_0_skips_the_weight(hvd, rank, [10.0], "shape")


@reproduction(2, "no call sites", SILENT, wrong={"horovod": SILENT})
def skipped_call_of_the_same_shape(hvd, rank):
    """Cause: as above, but only the lines that made the calls tell them apart.

    Right: an error on both ranks, because rank 1 is certain to come to rank 0's line next.
    """
    hvd.init()
    rank_0_skips_the_weight(hvd, rank, [10.0, 10.0], "call site")


@reproduction(2, "no call sites", SILENT, env={"HVDLIB_CHECK": "strict"}, wrong={"horovod": SILENT})
def skipped_call_under_strict_checks(hvd, rank):
    """Cause: the ranks are in two branches, which may be meant to pair up, but here are not.

    Right: an error on both ranks, with the setting that demands one line for all.
    """
    hvd.init()

    def weight():
        return hvd.allreduce(rank.tensor([1.0, 1.0]), op=hvd.Sum)

    def bias():
        return hvd.allreduce(rank.tensor([10.0, 10.0]), op=hvd.Sum)

    expect_error(hvd.HorovodInternalError, "call site", bias if rank.number == 0 else weight)


@reproduction(
    2,
    "no stall detection",
    "rank 0: hang in 'bias'\nrank 1: hang in 'weight'",
    env={"HVDLIB_DEADLOCK_TIME_SECONDS": "0.5"},
    wrong={"horovod": r"ranks 0, 1: hang \(allreduce.bias, allreduce.weight\)"},
)
def skipped_named_call(hvd, rank):
    """Cause: each rank waits under a name that the other will not submit.

    Right: an error on both ranks that gives the name.
    """
    hvd.init()
    name = "bias" if rank.number == 0 else "weight"
    expect_error(hvd.HorovodInternalError, name, lambda: total(hvd, rank, name=name))
