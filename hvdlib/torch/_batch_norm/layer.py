"""Batch normalisation over the joined batch of all ranks."""

# Annotations are evaluated here: TorchScript cannot read the text ones that torch.fx would copy.

import operator
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional
from torch.nn.utils.parametrize import is_parametrized

from hvdlib._core.process_set import ProcessSet, global_process_set, has_peers
from hvdlib._core.runtime import active_runtime
from hvdlib._core.warnings import warn_caller
from hvdlib.torch import _internals
from hvdlib.torch._batch_norm import identity
from hvdlib.torch._batch_norm.sums import first_sum, next_sum
from hvdlib.torch._internals import BatchNorm
from hvdlib.torch._tensors import is_lazy, untraced

_SUMS = first_sum, next_sum


class SyncBatchNorm(BatchNorm):
    """Batch normalisation with the statistics of all ranks' inputs together.

    In training, the outputs, gradients and running statistics are those of the joined batch. The
    ranks' batches may differ in size or be empty. Every rank that has not called `join()` must run
    the same layers in the same order, forward and backward. Otherwise the ranks get a
    `MismatchError`, or a `StallError` if one waits in another collective.

    A layer costs two small allreduces forward and one backward. On a GPU each comes with a second
    on the CPU, so that the host never waits for the device. Moments are taken about the mean, so a
    large mean costs no accuracy.

    Layers need no names. Two ranks' layers count as different if one rank holds a better match for
    the other's: a layer that has run with it before, was built by the same lines, or has the same
    path in the model or position among similar layers. So a rank may build further models, or load
    its model from a pickle. If each rank builds only a layer of its own, those are synchronised.
    To prevent that, give each its own `process_set`, or use torch's `BatchNorm`.

    In evaluation it computes what torch's layer does, and its `state_dict` loads into that layer.
    Call `eval()` before you export a model, and the result loads without hvdlib:

    - A model from `torch.jit.script` raises in training.
    - `torch.export` and `torch.jit.trace` raise in training, in a job of several ranks.
    - A model that `torch.fx` traced in training calls this layer, and synchronises. One that was
      traced in evaluation raises after `train()`. Once pickled, it stays in evaluation.

    The arguments that are not listed here are those of `torch.nn.BatchNorm1d`.

    Args:
        process_set: The ranks whose batches are joined.
        bias: If False, an affine layer learns a weight but no bias.
    """

    __module__ = "hvdlib.torch"

    def __new__(cls, *args: Any, **kwargs: Any) -> "SyncBatchNorm":
        # Copies and pickles come through here too, but not through __init__.
        layer = super().__new__(cls)
        identity.register(layer)
        return layer

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_set: ProcessSet = global_process_set,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype)
        self.process_set = process_set
        if not bias:
            self.register_parameter("bias", None)

    @classmethod
    def convert_sync_batchnorm(
        cls, module: nn.Module, process_set: ProcessSet = global_process_set
    ) -> nn.Module:
        """Replaces every batch-norm layer in `module` with a `SyncBatchNorm`.

        That includes `torch.nn.SyncBatchNorm`. The new layers hold the same parameters and buffers,
        so an existing optimizer stays valid. They also keep hooks, `qconfig` and other attributes.

        Returns:
            `module`, or its replacement if it is itself a batch-norm layer.

        Raises:
            ValueError: A layer cannot be converted, for example because its class has its own
                `forward`. Derive such a class from `SyncBatchNorm` and call `super().forward`, or
                convert only the other submodules.
        """
        for name, layer in module.named_modules():
            if isinstance(layer, BatchNorm) and (reason := _why_not_convertible(layer)):
                where = f"{name!r}, a" if name else "a"
                raise ValueError(f"cannot convert {where} {type(layer).__name__}: {reason}")
        converted: dict[nn.Module, nn.Module] = {}

        def convert(layer: nn.Module) -> nn.Module:
            if layer not in converted:
                is_norm = isinstance(layer, BatchNorm)
                converted[layer] = cls._like(layer, process_set) if is_norm else layer
                for name, child in _internals.children_of(layer).items():
                    if child is not None:
                        _internals.children_of(converted[layer])[name] = convert(child)
            return converted[layer]

        return convert(module)

    @classmethod
    def _like(cls, layer: Any, process_set: ProcessSet) -> nn.Module:
        has_own_forward = type(layer).forward is not SyncBatchNorm.forward
        if isinstance(layer, SyncBatchNorm) and (has_own_forward or isinstance(layer, cls)):
            layer.process_set = process_set
            return layer
        options = (layer.eps, layer.momentum, layer.affine, layer.track_running_stats)
        synced = cls(layer.num_features, *options, process_set)
        _internals.copy_attributes(layer, synced, without=("process_set", "process_group"))
        if hasattr(layer, "qconfig"):  # which may be the class's
            synced.qconfig = layer.qconfig
        return synced

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2:
            raise ValueError(f"expected an input of at least 2 dimensions, not {input.dim()}")

    def forward(self, input: Tensor) -> Tensor:
        """Normalises an input of shape `(batch, num_features, ...)`."""
        # TorchScript compiles only this branch.
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            if self.training:
                raise RuntimeError(
                    "a scripted SyncBatchNorm cannot synchronise the ranks; call eval() on the "
                    "scripted model, or train the original"
                )
            self._check_input_dim(input)
            return self._evaluate(input)
        else:  # noqa: RET505
            return self._forward(input)

    def _evaluate(self, input: Tensor) -> Tensor:
        mean, variance = self.running_mean, self.running_var
        untracked = mean is None and variance is None
        weight, bias = self.weight, self.bias
        return functional.batch_norm(input, mean, variance, weight, bias, untracked, 0.0, self.eps)

    def _forward(self, input: Tensor) -> Tensor:
        if isinstance(input, fx.Proxy):
            return self._record(input)
        if not self.training or not has_peers(self.process_set):
            return super().forward(input)
        if torch.jit.is_tracing() or torch.compiler.is_exporting():  # type: ignore[attr-defined, no-untyped-call]
            raise RuntimeError(
                "a traced or exported SyncBatchNorm cannot synchronise the ranks; call eval() first"
            )
        return self._synchronised(input)

    def _record(self, input: Any) -> Any:
        """For torch.fx, which looks into every layer that is not torch's own."""
        tracer = input.tracer
        path = tracer.path_of_module(self)
        if not self.training:
            # The graph fixes the mode, but train() still reaches this flag in the traced model.
            training = tracer.create_proxy("get_attr", f"{path}.training".lstrip("."), (), {})
            evaluating = tracer.create_proxy("call_function", operator.eq, (training, False), {})
            message = "this SyncBatchNorm was traced in evaluation mode, and cannot train"
            tracer.create_proxy(
                "call_function", _internals.traceable_assert, (evaluating, message), {}
            )
            return self._evaluate(input)
        # Whatever surrounds this call has been recorded too, and would run twice.
        has_hooks = _internals.has_forward_hooks(self)
        if not path or has_hooks or type(self).forward is not SyncBatchNorm.forward:
            raise RuntimeError(
                "in training, torch.fx can trace a SyncBatchNorm only as a submodule without hooks "
                "or a forward() of its own; call eval(), or have the tracer treat it as a leaf"
            )
        return tracer.create_proxy("call_module", path, (input,), {})

    def _synchronised(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        if input.shape[1] != self.num_features:
            raise ValueError(f"expected {self.num_features} channels, not {list(input.shape)}")
        values = input.to(torch.promote_types(input.dtype, torch.float32))
        others = [0, *range(2, input.dim())]
        per_channel = [-1] + [1] * (input.dim() - 2)

        # Moments about zero cancel when the mean is large, so they are taken about a first
        # estimate of it. The result does not depend on that pivot, which needs no gradient.
        own_count = input.numel() // self.num_features
        own_sums = values.detach().sum(others).double()
        compiling = torch.compiler.is_compiling()
        first, then = (untraced(first_sum), untraced(next_sum)) if compiling else _SUMS
        sums, count, call = first(self, own_sums, own_count, self.process_set)
        if count == 0:
            self._count_batch()
            return functional.batch_norm(input, None, None, self.weight, self.bias, True)
        if count == 1:
            raise ValueError("expected more than 1 value per channel, over all ranks, in training")
        pivot = (sums / count).to(values.dtype)
        centred = values - pivot.view(per_channel)
        moments = torch.stack([centred.sum(others), centred.square().sum(others)])
        offset, mean_square = then(moments.double(), call) / count
        variance = (mean_square - offset.square()).clamp_min(0)
        self._track(pivot + offset.detach(), variance.detach() * (count / (count - 1)))

        scale = torch.rsqrt(variance + self.eps)
        if self.weight is not None:
            scale = scale * self.weight
        shift = -offset * scale if self.bias is None else self.bias - offset * scale
        scale, shift = (factor.to(values.dtype).view(per_channel) for factor in (scale, shift))
        return (centred * scale + shift).to(input.dtype)

    def _count_batch(self) -> Tensor | None:
        batches = self.num_batches_tracked if self.track_running_stats else None
        return None if batches is None else batches.add_(1)

    def _track(self, mean: Tensor, variance: Tensor) -> None:
        if (batches := self._count_batch()) is None:
            return
        weight: Any = self.momentum
        if weight is None:  # Reading the count would make the host wait for a GPU.
            weight = batches.double().reciprocal() if batches.is_cuda else 1 / int(batches)
        for running, latest in ((self.running_mean, mean), (self.running_var, variance)):
            if running is not None:
                running.copy_(torch.lerp(running.double(), latest, weight))


def _why_not_convertible(layer: BatchNorm) -> str | None:
    if isinstance(layer, SyncBatchNorm):
        return None
    if any(map(is_lazy, [*layer.parameters(), *layer.buffers()])):
        return "run a forward pass first"
    if is_parametrized(layer):
        return "convert it before registering its parametrizations"
    known = (BatchNorm.forward, nn.SyncBatchNorm.forward)
    if type(layer).forward not in known or "forward" in vars(layer):
        return (
            "it has a forward() of its own. Derive its class from hvd.SyncBatchNorm and call "
            "super().forward(), or, if it is to stay unsynchronised, convert only other submodules"
        )
    return None


class _Warned:
    """For one job."""

    has_warned = False


def _warn_of_torchs_layer() -> None:
    """Without torch.distributed, `torch.nn.SyncBatchNorm` is plain batch normalisation."""
    if (runtime := active_runtime()) is None or not has_peers(global_process_set):
        return
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return
    if not (state := runtime.state_of(_Warned)).has_warned:
        state.has_warned = True
        warn_caller(
            "torch.nn.SyncBatchNorm synchronises nothing, since torch.distributed is not "
            "initialised: each rank uses the statistics of its own batch. Convert the model with "
            "hvd.SyncBatchNorm.convert_sync_batchnorm(model).",
            RuntimeWarning,
        )


_internals.observe_training_sync_batch_norm(_warn_of_torchs_layer)
