"""The Python core: a job's runtime, and the collectives that every adapter builds on."""
