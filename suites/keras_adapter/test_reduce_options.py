"""The optimizers and tapes of all three adapters accept and refuse the same options."""

from types import SimpleNamespace

import numpy as np
import pytest

import hvdlib

pytestmark = [pytest.mark.ranks(1), pytest.mark.variants("tensorflow")]


@pytest.fixture(params=["torch", "keras", "v1 optimizer", "tape"])
def adapter(request, keras, tf):
    """`wrap(**options)` distributes a new optimizer or tape, and `a` and `b` are its variables."""
    import hvdlib.keras
    import hvdlib.tensorflow

    if request.param == "torch":
        torch = pytest.importorskip("torch")
        import hvdlib.torch

        a, b = (torch.zeros(1, requires_grad=True) for _ in range(2))
        distribute, make = hvdlib.torch.DistributedOptimizer, lambda: torch.optim.SGD([a, b])
    elif request.param == "keras":
        a, b = keras.Variable(0.0), keras.Variable(0.0)
        distribute, make = hvdlib.keras.DistributedOptimizer, keras.optimizers.SGD
    else:
        a, b = tf.Variable(0.0), tf.Variable(0.0)
        distribute, make = {
            "v1 optimizer": (
                hvdlib.tensorflow.DistributedOptimizer,
                tf.compat.v1.train.AdamOptimizer,
            ),
            "tape": (hvdlib.tensorflow.DistributedGradientTape, tf.GradientTape),
        }[request.param]
    return SimpleNamespace(
        name=request.param, a=a, b=b, wrap=lambda **options: distribute(make(), **options)
    )


def test_bad_options_get_the_same_errors(adapter):
    a, b = adapter.a, adapter.b
    bad_groups = "groups must be a count or a list of lists of variables"
    cases = [
        *(({"op": op}, "op must be Average, Sum, Adasum") for op in (9, True, "sum")),
        *(
            ({"gradient_predivide_factor": factor}, "must be a positive number")
            for factor in (0, -1.0, np.inf, np.nan, "2")
        ),
        ({"gradient_predivide_factor": 2, "op": hvdlib.Sum}, "needs op=Average"),
        *(({"compression": c}, "must have compress and decompress") for c in ("fp16", None)),
        *(({"process_set": s}, "must be a ProcessSet") for s in ([0], None)),
        *(({"groups": groups}, bad_groups) for groups in (-1, 1.5, "2", [a, b], [["kernel"]])),
        ({"groups": [[a], [a, b]]}, "a variable appears more than once in groups"),
    ]
    if adapter.name != "tape":
        cases += [({"backward_passes_per_step": n}, "a positive integer") for n in (0, 1.5, None)]
    for options, message in cases:
        with pytest.raises(ValueError, match=message):
            adapter.wrap(**options)
    with pytest.raises(NotImplementedError, match="Adasum needs the global process set"):
        adapter.wrap(op=hvdlib.Adasum, process_set=hvdlib.ProcessSet([0]))


def test_every_form_of_groups_is_accepted(adapter):
    a, b = adapter.a, adapter.b
    for groups in (None, 0, 2, np.int64(2), [], [[a], [b]], ((a, b),)):
        adapter.wrap(groups=groups)


def test_num_groups_warns_at_the_programs_line_and_is_checked(adapter):
    with pytest.warns(DeprecationWarning, match="num_groups is deprecated") as caught:
        adapter.wrap(num_groups=2)
    assert [warning.filename for warning in caught] == [__file__]
    with (
        pytest.warns(DeprecationWarning, match="num_groups"),
        pytest.raises(ValueError, match="groups must be"),
    ):
        adapter.wrap(num_groups=-1)
