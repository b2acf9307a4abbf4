"""Running suites that were written for other MPI plugins."""
