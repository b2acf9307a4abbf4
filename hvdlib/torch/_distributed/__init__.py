"""The backend behind `torch.distributed.init_process_group("hvdlib")`."""

from hvdlib.torch._distributed.creation import create_group

__all__ = ["create_group"]
