"""SyncBatchNorm on a device that the engine does not know, whose backward pass has a thread."""

import pytest
from torch.utils import backend_registration

pytestmark = pytest.mark.ranks(1)


def test_the_backward_allreduce_stays_on_the_tensors_device(launch):
    if not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"):
        pytest.skip("this torch cannot define a device in Python")

    # In a job of its own, since a device cannot be unregistered.
    def program(rank):
        import threading
        from unittest import mock

        import torch
        from torch.utils._python_dispatch import TorchDispatchMode
        from torch.utils._pytree import tree_leaves, tree_map_only
        from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

        import hvdlib.torch as hvd
        from hvdlib.torch._batch_norm import sums

        _setup_privateuseone_for_python_backend("far")

        class Far(torch.Tensor):
            __torch_function__ = torch._C._disabled_torch_function_impl

            def __new__(cls, near):
                options = {"strides": near.stride(), "dtype": near.dtype, "device": "far:0"}
                far = cls._make_wrapper_subclass(cls, near.shape, **options)
                far.near = near
                return far

            @classmethod
            def __torch_dispatch__(cls, *call):
                return Emulation().__torch_dispatch__(*call)

        class Emulation(TorchDispatchMode):
            def __torch_dispatch__(self, function, _, arguments=(), options=None):
                options = dict(options or {})
                is_far = any(isinstance(leaf, Far) for leaf in tree_leaves(arguments))
                if options.get("device") is not None:
                    is_far, options["device"] = options["device"].type == "far", "cpu"
                result = function(*tree_map_only(Far, lambda t: t.near, arguments), **options)
                if function._schema.is_mutable:
                    return arguments[0]
                return tree_map_only(torch.Tensor, Far, result) if is_far else result

        def backward(layer, inputs):
            (layer(inputs.sin()) * layer(layer(inputs).tanh())).cos().sum().backward()

        def noting_thread(*arguments, **options):
            threads.append(threading.get_ident())
            return hvd.allreduce_(*arguments, **options)

        hvd.init()
        torch.manual_seed(0)
        joined, threads = torch.randn(6, 3, dtype=torch.float64, requires_grad=True), []
        bare = {"affine": False, "track_running_stats": False}
        backward(torch.nn.BatchNorm1d(3, **bare), joined)
        with Emulation(), mock.patch.object(sums, "allreduce_", noting_thread):
            own = joined.detach()[rank::2].to("far:0").requires_grad_()
            backward(hvd.SyncBatchNorm(3, **bare), own)
            gradient = own.grad.cpu()
        torch.testing.assert_close(gradient, joined.grad[rank::2])
        # Autograd runs CPU nodes on the calling thread, where they would race the device's.
        assert [thread == threading.get_ident() for thread in threads] == [True] * 6 + [False] * 3

    launch(program, 2, "plain").succeed(120)
