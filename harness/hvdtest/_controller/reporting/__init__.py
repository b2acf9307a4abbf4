"""Turning the ranks' results into the reports that pytest expects of one process."""
