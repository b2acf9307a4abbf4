"""`out=`, and what torch must know of a write, on the fast path and off it."""

import pickle
import sys

import pytest
import torch

import hvdlib.torch
from hvdlib._core.fast_path import with_fast_path
from hvdlib.torch._collectives import collectives
from hvdlib.torch._tensors import plain_tensors

pytestmark = pytest.mark.ranks(2)

KINDS = ["allreduce", "allgather", "alltoall", "reducescatter"]
FORMS = [*KINDS, *(f"{kind}_async" for kind in KINDS)]
BLOCKING = [*KINDS, "allreduce_", "broadcast", "broadcast_"]
WITH_FAST_PATH = [
    *BLOCKING,
    *(f"{kind}_async" for kind in ("allreduce", "allgather", "broadcast", "reducescatter")),
    "allreduce_async_",
    "broadcast_async_",
]


@pytest.fixture(params=["exchange", "capsules"])
def hvd(hvd, request, monkeypatch):
    """Also as with a release of torch that lacks DLPack's C exchange API."""
    if request.param == "capsules":
        monkeypatch.delattr(torch.Tensor, "__dlpack_c_exchange_api__", raising=False)
        for name in WITH_FAST_PATH:
            function = with_fast_path(getattr(collectives, name), plain_tensors(), "")
            monkeypatch.setattr(hvd, name, function)
    return hvd


def given(rank):
    return torch.arange(8.0).view(4, 2) + 10 * rank


def expected_of(form, rank):
    mean, rows = (given(0) + given(1)) / 2, slice(2 * rank, 2 * rank + 2)
    return {
        "allreduce": mean,
        "allgather": torch.cat([given(0), given(1)]),
        "alltoall": torch.cat([given(0)[rows], given(1)[rows]]),
        "reducescatter": mean[rows],
        "broadcast": given(1),
    }[form.partition("_")[0]]


def run(hvd, form, tensor, **options):
    result = getattr(hvd, form)(tensor, *[1] * ("broadcast" in form), **options)
    if "async" not in form:
        return result
    return hvd.synchronize(result)[0] if "alltoall" in form else hvd.synchronize(result)


def test_plain_calls_run_no_python_of_the_library(hvd, world):
    def python_calls(form, tensor, **options):
        calls = []
        sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
        result = run(hvd, form, tensor, name="plain", **options)
        sys.setprofile(None)
        assert torch.equal(result, expected_of(form, world.rank)), form
        return [code.co_name for code in calls if "hvdlib" in code.co_filename.split("/")[-3:-1]]

    for form in BLOCKING:
        assert python_calls(form, given(world.rank)) == []
        with torch.no_grad():
            assert python_calls(form, torch.nn.Parameter(given(world.rank))) == []
        assert python_calls(form, given(world.rank).t().contiguous().t()) != []
    for form in KINDS:
        out = torch.empty_like(expected_of(form, world.rank))
        assert python_calls(form, given(world.rank), out=out) == []


class Subclass(torch.Tensor):
    pass


def test_out_in_any_layout_gets_the_result_and_a_new_version(hvd, world):
    makers = {
        "plain": torch.zeros_like,
        "shared": lambda like: hvd.empty(like.shape),
        "transposed": lambda like: torch.zeros(like.shape[::-1]).t(),
        "negative": lambda like: torch._neg_view(torch.zeros_like(like)),
        "subclass": lambda like: torch.zeros_like(like).as_subclass(Subclass),
    }
    for form in FORMS:
        expected = expected_of(form, world.rank)
        for label, make in makers.items():
            own, out = given(world.rank), make(expected)
            version = out._version
            assert run(hvd, form, own, out=out) is out
            assert out.tolist() == expected.tolist(), (form, label)
            assert (own._version, out._version > version) == (given(0)._version, True)


def test_a_conjugate_out(hvd, world):
    out = torch.zeros(2, dtype=torch.complex64).conj()
    assert hvd.allgather(torch.tensor([1j + world.rank]), out=out).tolist() == [1j, 1 + 1j]


def test_a_shard_is_gathered_into_its_whole_and_scattered_back(hvd, world):
    whole = torch.zeros(8, 2)
    shard = whole.chunk(2)[world.rank].copy_(given(world.rank))
    assert torch.equal(hvd.allgather(shard, out=whole), expected_of("allgather", world.rank))
    assert torch.equal(hvd.reducescatter(whole, op=hvd.Sum, out=shard), 2 * given(world.rank))


def test_out_is_refused_where_a_gradient_is_required(hvd, world):
    for form in FORMS:
        expected = expected_of(form, world.rank)
        for chosen, culprit in enumerate(["the tensor", "out"]):
            own, out = tensors = given(world.rank), torch.zeros_like(expected)
            tensors[chosen].requires_grad_()
            with pytest.raises(RuntimeError, match=f"differentiation, but {culprit} requires"):
                run(hvd, form, own, name="refused", out=out)
            with torch.no_grad():
                assert torch.equal(run(hvd, form, own, out=out), expected)
            assert out.grad_fn is None


def test_out_with_compression(hvd, world):
    own, out = given(world.rank).requires_grad_(), torch.zeros(4, 2)
    with pytest.raises(RuntimeError, match="requires grad"):
        hvd.allreduce(own, name="refused", compression=hvd.Compression.fp16, out=out)
    assert hvd.allreduce(own.detach(), compression=hvd.Compression.fp16, out=out) is out
    assert torch.equal(out, expected_of("allreduce", world.rank))
    assert out._version > 0


def test_what_out_may_not_be(hvd):
    for out, message in [
        (torch.zeros(2).numpy(), "out must be a torch tensor"),
        (torch.zeros(2, device="meta"), "only CPU and CUDA"),
        (torch.zeros(2).to_sparse(), "dense tensor"),
        (torch.zeros(1).expand(2), "overlaps itself"),
        (torch.zeros(2).double(), r"out is float64\[2\], but the result is float32\[\*\]"),
        (torch.zeros(0), r"out is float32\[0\], but the result is float32\[2\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            hvd.allgather(torch.ones(1), name="refused", out=out)


def test_a_write_does_not_reach_a_lazy_clone(hvd, world):
    for form in ("allreduce_", "broadcast_", "allreduce", "allreduce_async"):
        original = given(world.rank).clone()
        clone = torch._lazy_clone(original)
        run(hvd, form, *[clone] if form.endswith("_") else [original], **out_for(form, clone))
        assert torch.equal(clone, expected_of(form, world.rank))
        assert torch.equal(original, given(world.rank))


def out_for(form, tensor):
    return {} if form.endswith("_") else {"out": tensor}


def test_inference_tensors(hvd, world):
    with torch.inference_mode():
        own, out = given(world.rank), torch.zeros(4, 2)
        assert hvd.allreduce(own, out=out) is out
        assert hvd.allgather(own).is_inference()
    assert torch.equal(hvd.allreduce_(own), out)


@pytest.fixture(params=["allreduce", "allreduce_", "allgather", "allreduce_async"])
def call(request, hvd):
    return lambda tensor: getattr(hvd, request.param)(tensor, name="unseen")


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_a_tracer_is_refused(call):
    with pytest.raises(RuntimeError, match="cannot record"):
        torch.jit.trace(call, torch.ones(2))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_tangent_is_refused(hvd, call):
    with torch.autograd.forward_ad.dual_level():
        with pytest.raises(NotImplementedError, match="forward-mode"):
            call(torch.autograd.forward_ad.make_dual(torch.ones(2), torch.ones(2)))
        assert hvd.allreduce(torch.ones(2)).tolist() == [1, 1]


def test_integers_of_under_a_byte_are_not_taken_for_bytes(hvd):
    with pytest.raises(ValueError, match="uint4 is not supported"):
        hvd.allreduce(torch.ones(2, dtype=torch.uint8).view(torch.uint4), name="nibbles")


@pytest.mark.parametrize("part", [slice(None), slice(4, None), slice(1, None, 2)])
def test_a_tensor_whose_storage_was_freed_is_refused(hvd, part):
    freed = torch.ones(8)[part]
    freed.untyped_storage().resize_(0)
    for options in ({"tensor": freed}, {"tensor": torch.ones(2), "out": freed}):
        with pytest.raises(ValueError, match="no memory"):
            hvd.allgather(name="freed", **options)


@pytest.mark.parametrize("hvd", ["exchange"], indirect=True)
def test_calls_in_a_compiled_function(hvd, world):
    @torch.compile(backend="aot_eager")
    def function(tensor, out):
        doubled = tensor * 2
        hvd.allreduce_(doubled)
        hvd.allgather(doubled + 1, out=out)
        return hvd.allreduce(out - 1) / 2

    for _ in range(2):
        result = function(given(world.rank), torch.zeros(8, 2))
        assert torch.equal(result, expected_of("allreduce", world.rank).repeat(2, 1))


@pytest.mark.filterwarnings("error:Dynamo does not know")
@pytest.mark.parametrize("hvd", ["exchange"], indirect=True)
def test_asynchronous_calls_in_a_compiled_function(hvd, world):
    @torch.compile(backend="aot_eager")
    def function(tensor):
        doubled = tensor * 2
        handle = hvd.allreduce_async_(doubled)
        ones = torch.ones_like(tensor)
        hvd.poll(handle)
        hvd.synchronize(handle)
        return (doubled + ones - 1) / 2

    for _ in range(2):
        assert torch.equal(function(given(world.rank)), expected_of("allreduce", world.rank))


@pytest.mark.ranks(1)
def test_the_functions_can_be_pickled():
    for name in WITH_FAST_PATH:
        function = getattr(hvdlib.torch, name)
        assert pickle.loads(pickle.dumps(function)) is function
