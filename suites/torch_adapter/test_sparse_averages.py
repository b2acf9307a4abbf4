import pytest
import torch

from collectives.sparse import integer_slices

pytestmark = pytest.mark.ranks(3)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "int64"])
def test_an_average_of_sparse_integers_equals_the_dense_one(hvd, world, dtype):
    inputs, expected = integer_slices(dtype, world.size)
    indices, rows = map(torch.from_numpy, inputs[world.rank])
    tensor = torch.sparse_coo_tensor(indices[None], rows, expected.shape, check_invariants=True)
    average = hvd.sparse_allreduce_async(tensor, "average", hvd.Average)()
    torch.testing.assert_close(average.to_dense(), torch.from_numpy(expected), rtol=0, atol=0)


def test_sparse_booleans_have_no_average(hvd):
    with pytest.raises(ValueError, match="no average"):
        hvd.sparse_allreduce_async(torch.ones(2, dtype=torch.bool).to_sparse(), "b", hvd.Average)
