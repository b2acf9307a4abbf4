"""Starting, reusing and ending the groups of processes that run tests."""
