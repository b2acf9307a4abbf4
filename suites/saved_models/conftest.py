from pathlib import Path
from types import SimpleNamespace

import pytest

from hvdlib._cli import main
from saved_models.plain_process import shared_plain_process


@pytest.fixture(scope="session")
def plain_process():
    return shared_plain_process()


@pytest.fixture
def horovod_models():
    """The folder of those that the real Horovod saved."""
    return Path(__file__).with_name("horovod")


@pytest.fixture
def strip(capsys):
    """Runs `hvdlib strip` in this process, which has imported TensorFlow already."""
    import tensorflow  # noqa: F401

    def run(*arguments, status=0):
        capsys.readouterr()
        actual = main(["strip", *map(str, arguments)])
        out, err = capsys.readouterr()
        assert actual == status, out + err
        return SimpleNamespace(out=out, err=err)

    return run
