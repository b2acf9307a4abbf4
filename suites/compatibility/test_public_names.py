"""The public names and signatures change only on purpose: see `public_names.py`."""

import pytest

from compatibility import public_names

pytestmark = pytest.mark.ranks(1)


@pytest.mark.parametrize("module", public_names.MODULES)
def test_names_and_signatures_are_as_recorded(module):
    if module == "hvdlib.ray":
        pytest.importorskip("ray", reason="ray is not installed")
    assert public_names.listing(module) == public_names.recorded(module)
