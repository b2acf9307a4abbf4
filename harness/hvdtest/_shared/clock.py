"""The clock of a rank's own waits and timers."""

import functools
import time

# Tools such as freezegun replace `time.monotonic`, even where it was imported by name.
monotonic = functools.partial(time.clock_gettime, time.CLOCK_MONOTONIC)
