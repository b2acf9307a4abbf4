"""What the host has of CUDA and NCCL, found without creating a context."""
