"""Imports PyTorch, or says how to get one that hvdlib can use."""

try:
    import torch
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError(
        "hvdlib.torch needs PyTorch: pip install torch", name="torch"
    ) from None

if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 8):
    raise ImportError(
        f"hvdlib.torch needs PyTorch 2.8 or later, not {torch.__version__}: "
        "pip install 'torch>=2.8'"
    )
