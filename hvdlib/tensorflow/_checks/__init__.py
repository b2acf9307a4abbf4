"""Checks that turn a graph's silently wrong result into an error."""
