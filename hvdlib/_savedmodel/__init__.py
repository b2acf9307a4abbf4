"""Replaces the collective ops in a SavedModel by what they compute in a single process."""
