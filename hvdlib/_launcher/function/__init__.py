"""`hvdlib.run`, which runs a Python function as a job."""
