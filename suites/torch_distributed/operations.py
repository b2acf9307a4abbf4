"""The operations of generated programs. Each takes a `programs.Site` and returns its works."""

import torch
import torch.distributed as dist

OPERATIONS = {}


def operation(function):
    OPERATIONS[function.__name__] = function
    return function


def in_place(site, slot=0, shape=None):
    return site.tensor(site.values(site.rank, slot, shape), site.reduced(slot, shape))


def shapes(site):
    """Of the tensors of a coalesced call."""
    return enumerate([site.shape, site.uneven("second"), (3,)][: site.choose("count", [1, 2, 3])])


def coalesced(site, function, arguments, **options):
    with dist._coalescing_manager(site.group, async_ops=site.options["async_op"]) as manager:
        for tensors in arguments:
            function(*tensors, group=site.group, **options)
    return manager.works


@operation
def barrier(site):
    return dist.barrier(**site.options)


@operation
def broadcast(site):
    tensor = site.tensor(site.values(site.rank), site.values(site.root))
    return dist.broadcast(tensor, site.call.members[site.root], **site.options)


@operation
def all_reduce(site):
    return dist.all_reduce(in_place(site), site.op, **site.options)


@operation
def all_reduce_coalesced(site):
    tensors = [in_place(site, *part) for part in shapes(site)]
    # This form alone returns a future.
    future = dist.all_reduce_coalesced(tensors, site.op, **site.options)
    return future and FutureAsWork(future)


class FutureAsWork:
    def __init__(self, future):
        self.get_future, self.wait, self.is_completed = lambda: future, future.wait, future.done


@operation
def all_reduce_in_a_manager(site):
    arguments = [[in_place(site, *part)] for part in shapes(site)]
    return coalesced(site, dist.all_reduce, arguments, op=site.op)


@operation
def sparse_all_reduce(site):
    def sparse(rank):
        """Its rows may repeat, or be none."""
        count, rows = site.choose(rank, [0, 1, 4, 30]), site.shape[0] + 1
        indices = [site.choose((rank, entry), range(rows)) for entry in range(count)]
        values = site.values(rank, shape=(count, *site.shape[1:])) // 32
        indices, shape = torch.tensor([indices], dtype=torch.int64), (rows, *site.shape[1:])
        return torch.sparse_coo_tensor(indices, values, shape, check_invariants=True)

    tensor = sparse(site.rank)
    site.results.append((tensor, sum(sparse(rank).to_dense() for rank in site.ranks)))
    return dist.all_reduce(tensor, **site.options)


@operation
def reduce(site):
    expected = site.reduced() if site.rank == site.root else None
    tensor = site.tensor(site.values(site.rank), expected)
    return dist.reduce(tensor, site.call.members[site.root], site.op, **site.options)


def gather_lists(site, slot, sizes):
    parts = [site.values(rank, slot, sizes[rank]) for rank in site.ranks]
    return [site.output(part) for part in parts], site.input(parts[site.rank])


def gather_tensors(site, slot=0, shape=None):
    parts = [site.values(rank, slot, shape) for rank in site.ranks]
    return site.output(torch.cat(parts)), site.input(parts[site.rank])


@operation
def all_gather(site):
    return dist.all_gather(*gather_lists(site, 0, [site.shape] * site.size), **site.options)


@operation
def all_gather_uneven(site):
    sizes = [site.uneven(rank) for rank in site.ranks]
    return dist.all_gather(*gather_lists(site, 0, sizes), **site.options)


@operation
def all_gather_single(site):
    return dist.all_gather_single(*gather_tensors(site), **site.options)


@operation
def all_gather_coalesced(site):
    pairs = [gather_lists(site, slot, [shape] * site.size) for slot, shape in shapes(site)]
    by_rank = [[outputs[rank] for outputs, _ in pairs] for rank in site.ranks]
    future = dist.all_gather_coalesced(by_rank, [own for _, own in pairs], **site.options)
    return future and FutureAsWork(future)


@operation
def all_gather_in_a_manager(site):
    arguments = [gather_tensors(site, *part) for part in shapes(site)]
    return coalesced(site, dist.all_gather_single, arguments)


@operation
def gather(site):
    own, outputs = site.input(site.values(site.rank)), None
    if site.rank == site.root:
        outputs = [site.output(site.values(rank)) for rank in site.ranks]
    return dist.gather(own, outputs, site.call.members[site.root], **site.options)


@operation
def scatter(site):
    own, inputs = site.output(site.values(site.root, site.rank)), None
    if site.rank == site.root:
        inputs = [site.input(site.values(site.root, rank)) for rank in site.ranks]
    return dist.scatter(own, inputs, site.call.members[site.root], **site.options)


@operation
def reduce_scatter(site):
    is_even = site.choose("even", [True, False])
    sizes = [site.shape if is_even else site.uneven(rank) for rank in site.ranks]
    inputs = [site.input(site.values(site.rank, rank, sizes[rank])) for rank in site.ranks]
    output = site.output(site.reduced(site.rank, sizes[site.rank]))
    return dist.reduce_scatter(output, inputs, site.op, **site.options)


def scatter_tensors(site, slot=0, shape=None):
    parts = [site.values(site.rank, (slot, rank), shape) for rank in site.ranks]
    return site.output(site.reduced((slot, site.rank), shape)), site.input(torch.cat(parts))


@operation
def reduce_scatter_single(site):
    return dist.reduce_scatter_single(*scatter_tensors(site), site.op, **site.options)


@operation
def reduce_scatter_in_a_manager(site):
    arguments = [scatter_tensors(site, *part) for part in shapes(site)]
    return coalesced(site, dist.reduce_scatter_single, arguments, op=site.op)


def exchanged(site, is_even):
    """What this rank receives from each rank, and what it sends to each."""

    def part(source, target):
        return site.values(source, target, None if is_even else site.uneven(source, target))

    return [part(r, site.rank) for r in site.ranks], [part(site.rank, r) for r in site.ranks]


def exchange_lists(site, is_even):
    received, sent = exchanged(site, is_even)
    return dist.all_to_all([*map(site.output, received)], [*map(site.input, sent)], **site.options)


@operation
def all_to_all(site):
    return exchange_lists(site, is_even=True)


@operation
def all_to_all_uneven(site):
    return exchange_lists(site, is_even=False)


@operation
def all_to_all_single(site):
    is_even = site.choose("even", [True, False])
    received, sent = exchanged(site, is_even)
    splits = [] if is_even else [[len(part) for part in parts] for parts in (received, sent)]
    tensors = site.output(torch.cat(received)), site.input(torch.cat(sent))
    return dist.all_to_all_single(*tensors, *splits, **site.options)


@operation
def objects(site):
    def thing(rank, slot=0):
        return {"from": rank, "slot": slot, "text": "é" * site.uneven(rank, slot)[0]}

    is_root, root = site.rank == site.root, site.call.members[site.root]
    everyones, group = [thing(rank) for rank in site.ranks], site.group
    roots = [thing(site.root, rank) for rank in site.ranks]
    found = [None] * site.size
    match site.choose("form", ["all_gather", "gather", "broadcast", "scatter", "send"]):
        case "all_gather":
            dist.all_gather_object(found, thing(site.rank), group)
            site.results.append((found, everyones))
        case "gather":
            dist.gather_object(thing(site.rank), found if is_root else None, root, group)
            site.results += [(found, everyones)] * is_root
        case "broadcast":
            dist.broadcast_object_list(found := list(roots) if is_root else found, root, group)
            site.results.append((found, roots))
        case "scatter":
            dist.scatter_object_list(found := [None], roots if is_root else None, root, group)
            site.results.append((found, [roots[site.rank]]))
        case "send" if is_root:
            for member in sorted(set(site.call.members) - {root}):
                dist.send_object_list(roots, member, group)
        case "send":
            source = dist.recv_object_list(found, root, group)
            site.results.append(((source, found), (root, roots)))


def messages(site):
    """The same list on every rank: source, target, tag and values. Tags repeat."""
    pairs = [(source, target) for source in site.ranks for target in site.ranks if source != target]
    for slot in range(site.choose("count", range(1, 6)) if pairs else 0):
        source, target = site.choose(("pair", slot), pairs)
        values = site.values(source, slot, site.uneven(slot))
        yield source, target, site.choose(("tag", slot), [0, 1, 2**31 - 1]), values


def own_ends(site):
    """This rank's sends and receives, as the arguments of `P2POp`."""
    members = site.call.members
    for source, target, tag, values in messages(site):
        if site.rank == source:
            yield dist.isend, site.input(values), members[target], site.group, tag
        if site.rank == target:
            yield dist.irecv, site.output(values), members[source], site.group, tag


def ended_if_blocking(site, works):
    if site.options["async_op"]:
        return works
    for work in works:
        work.wait()
    return None


@operation
def send_and_recv(site):
    blocking = {dist.isend: dist.send, dist.irecv: dist.recv}
    if site.options["async_op"]:
        return [function(*arguments) for function, *arguments in own_ends(site)]
    for function, *arguments in own_ends(site):
        blocking[function](*arguments)
    return None


@operation
def tags_out_of_order(site):
    """The sort is stable, and messages of one tag keep their order."""
    ends = list(own_ends(site))
    works = [function(*arguments) for function, *arguments in ends if function is dist.isend]
    for function, *arguments in sorted(ends, key=lambda end: -end[-1]):
        if function is dist.irecv:
            dist.recv(*arguments)
    return ended_if_blocking(site, works)


@operation
def batch_isend_irecv(site):
    batch = [dist.P2POp(*end) for end in own_ends(site)]
    return ended_if_blocking(site, dist.batch_isend_irecv(batch) if batch else [])


@operation
def recv_from_any_source(site):
    members, tag = site.call.members, 2 + site.call.seed % 2**20  # no other call's
    if site.rank != site.root:
        work = dist.isend(site.input(site.values(site.rank)), members[site.root], site.group, tag)
        return ended_if_blocking(site, [work])
    others = [rank for rank in site.ranks if rank != site.root]
    tensors = [site.tensor(site.values(site.root), None) for _ in others]
    by_source = {dist.recv(tensor, None, site.group, tag): tensor for tensor in tensors}
    site.results += [(by_source[members[rank]], site.values(rank)) for rank in others]
    return None
