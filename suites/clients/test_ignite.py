from importlib.util import find_spec

import pytest

pytestmark = [
    pytest.mark.extended,
    pytest.mark.ranks(1, timeout=300),
    pytest.mark.skipif(not find_spec("ignite"), reason="needs Horovod's clients"),
]


@pytest.mark.parametrize("start", ["hvdrun", "Parallel", "spawn"])
def test_the_horovod_backend_equals_one_process(run, start):
    from clients.model import assert_same_weights, loss, network, rows, sgd

    results = run("with_ignite", start, launcher=start == "hvdrun")

    model, (features, classes) = network(seed=0), rows(0, 32)
    optimizer = sgd(model)
    for batch in 2 * list(zip(features.split(8), classes.split(8), strict=True)):
        optimizer.zero_grad()
        loss(model, batch).backward()
        optimizer.step()
    assert_same_weights(results, model)
    metrics = {
        "accuracy": (model(features).argmax(1) == classes).double().mean().item(),
        "loss": loss(model, (features, classes)).item(),
    }
    for rank, result in enumerate(results):
        assert result["place"] == ("horovod", rank, 2)
        assert result["metrics"] == pytest.approx(metrics)
        assert result["reduced"] == [5, 2.5, 3, 6]
        assert result["gathered"] == [[2, 3], ["rank 0", "rank 1"]]
        assert result["objects"] == [{"rank": 0}, {"rank": 1}]
        assert result["in a group"] == [rank + 2]
        assert result["broadcast"] == [3, "rank 1"]
