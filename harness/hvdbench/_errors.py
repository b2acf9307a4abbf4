"""The two ways in which hvdbench fails."""


class JobError(Exception):
    """The ranks crashed or hung. `output` is the last of what they printed."""

    def __init__(self, summary: str, output: str = "") -> None:
        super().__init__(summary)
        self.output = output


class UsageError(Exception):
    """Input that cannot be used. Nothing has been measured or written."""
