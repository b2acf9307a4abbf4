"""Deciding when each rank runs which test, and when to stop waiting for one."""
