"""Starting a job's processes, on this host and through agents, and forwarding their output."""
