"""The `backend` fixture of the suites that test the data paths and matching."""

import pytest


@pytest.fixture(params=["shm", "mpi", "tcp", "two-level"])
def backend(request):
    return request.param
