"""Intercepting torch.distributed."""
