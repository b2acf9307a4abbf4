"""What a reproduction is, how it checks its subject, and how a run is summed up."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

RIGHT = "right"


class WrongOutcomeError(Exception):
    pass


@dataclass(frozen=True)
class Reproduction:
    """`program(hvd, rank)` runs on each of `size` ranks, and starts with `hvd` uninitialised.

    `rank.tensor(values)` makes a tensor of the subject's kind. `rank.post(name, value)` and
    `rank.fetch(name)` order the ranks without the subject's help.

    A control with `fault` must give a verdict that matches `caught`. `wrong` has the same kind of
    pattern for each subject that is known to miss the right outcome.
    """

    program: Callable
    size: int
    fault: str
    caught: str
    wrong: dict[str, str] = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)
    mpi4py_first: bool = False

    @property
    def name(self):
        return self.program.__name__


def reproduction(*arguments, **options):
    return lambda program: Reproduction(program, *arguments, **options)


def expect(actual, expected):
    actual = actual.tolist() if hasattr(actual, "tolist") else actual
    if actual != expected:
        raise WrongOutcomeError(f"got {actual} instead of {expected}")


def expect_error(kind, pattern, call):
    """The call must raise a `kind` whose message matches `pattern`."""
    try:
        result = call()
    except WrongOutcomeError:
        raise
    except Exception as error:
        if isinstance(error, kind) and re.search(pattern, str(error), re.DOTALL | re.IGNORECASE):
            return
        raise WrongOutcomeError(f"raised the wrong error, {describe(error)}") from error
    result = result.tolist() if hasattr(result, "tolist") else result
    raise WrongOutcomeError(f"got {result} instead of an error")


def describe(error):
    return " ".join(f"{type(error).__name__}: {error}".split())


def outcome_of(program, hvd, rank):
    try:
        program(hvd, rank)
    except WrongOutcomeError as error:
        return str(error)
    except Exception as error:
        return f"raised {describe(error)}"
    return RIGHT


def verdict_of(outcomes):
    """RIGHT, or a line for each other outcome, such as "ranks 0, 1: hang"."""
    ranks = {}
    for number, outcome in enumerate(outcomes):
        if outcome != RIGHT:
            ranks.setdefault(outcome, []).append(str(number))
    lines = [f"rank{'s' * (len(r) > 1)} {', '.join(r)}: {text}" for text, r in ranks.items()]
    return "\n".join(lines) or RIGHT
