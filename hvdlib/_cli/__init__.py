"""The `hvdlib` command."""
