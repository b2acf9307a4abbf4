"""Two different operations have one name."""

from regressions.reproduction import expect, expect_error, reproduction


def rank_0_submits_first(hvd, rank, submit):
    """Its operations are all in flight together, since none can end before the peers join in.

    `submit` gives pairs of a handle and its sum. If rank 0 is refused the peers submit nothing, as
    their outcome would depend on how soon its earlier operations end.
    """
    pending = []
    if rank.number == 0:
        try:
            pending = submit()
        finally:
            rank.post("accepted", bool(pending))
    elif rank.fetch("accepted"):
        pending = submit()
    for handle, total in pending:
        expect(hvd.synchronize(handle), [total])


@reproduction(
    2,
    "kind in name",
    "rank 0: hang in 'allreduce.x'\nrank 1: hang in 'broadcast.x'",
    wrong={"horovod": r"ranks 0, 1: hang \(allreduce.x, broadcast.x\)"},
)
def two_kinds_under_one_name(hvd, rank):
    """Cause: the kind is part of the key, so the two requests are never compared.

    Right: an error on both ranks that shows both kinds.
    """
    hvd.init()
    x = rank.tensor([1.0])
    calls = [lambda: hvd.allreduce(x, name="x", op=hvd.Sum), lambda: hvd.broadcast(x, 0, name="x")]
    expect_error(hvd.HorovodInternalError, "allreduce.*broadcast", calls[rank.number])


@reproduction(2, "no checks", r"ranks 0, 1: got \[2.0, 2.0\] instead of an error")
def two_shapes_under_one_name(hvd, rank):
    """Cause: ranks give one name to different tensors.

    Right: an error about the shapes on both ranks, after which the name can be used.
    """
    hvd.init()

    def reduce(length):
        return hvd.allreduce(rank.tensor([1.0] * length), name="x", op=hvd.Sum)

    expect_error(hvd.HorovodInternalError, "shape", lambda: reduce(rank.number + 1))
    expect(reduce(1), [2])


@reproduction(2, "name overwrites", r"rank 0: got \[101.0\] instead of an error\nrank 1: got \[101")
def name_already_in_flight(hvd, rank):
    """Cause: rank 0 uses a name again before the first operation under it has ended.

    Right: a ValueError for the second call, and the first one's sum on both ranks.
    """
    hvd.init()
    if rank.number == 1:
        rank.fetch("second call")
    first = hvd.allreduce_async(rank.tensor([1.0]), name="loss", op=hvd.Sum)

    def again():
        try:
            second = hvd.allreduce_async(rank.tensor([100.0]), name="loss", op=hvd.Sum)
        finally:
            rank.post("second call")
        return hvd.synchronize(second)

    if rank.number == 0:
        expect_error(ValueError, "in flight|same name", again)
    expect(hvd.synchronize(first), [2])


@reproduction(
    2,
    "one namespace",
    "rank 0: raised ValueError: the name 'noname.1' is already",
    wrong={"horovod": "rank 0: raised ValueError: .* same name as another tensor"},
)
def name_that_looks_automatic(hvd, rank):
    """Cause: automatic names are ordinary strings, which a program's own can equal.

    Right: every operation runs.
    """
    hvd.init()
    names = [None, *(f"noname.{number}" for number in range(3))]

    def submit():
        return [
            (hvd.allreduce_async(rank.tensor([float(value)]), name=name, op=hvd.Sum), 2 * value)
            for value, name in enumerate(names)
        ]

    rank_0_submits_first(hvd, rank, submit)


@reproduction(3, "names ignore sets", "rank 0: raised ValueError: the name 'loss' is already")
def one_name_in_two_process_sets(hvd, rank):
    """Cause: one table of names serves all process sets.

    Right: each set gets its own sum.
    """
    pair = hvd.ProcessSet([0, 1])
    hvd.init(process_sets=[pair])
    sets = {6: {}, 3: {"process_set": pair}} if rank.number < 2 else {6: {}}

    def submit():
        own = rank.tensor([rank.number + 1.0])
        return [
            (hvd.allreduce_async(own, name="loss", op=hvd.Sum, **options), total)
            for total, options in sets.items()
        ]

    rank_0_submits_first(hvd, rank, submit)
