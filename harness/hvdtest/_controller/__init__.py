"""The process that tells the ranks which test to run, and reports one result for each."""
