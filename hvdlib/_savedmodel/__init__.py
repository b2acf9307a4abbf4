"""Replaces the collective ops in a SavedModel by what they compute in a single process.

It serves `hvdlib strip`, and `tf.saved_model.save` in a job. It never loads hvdlib's ops.
"""
