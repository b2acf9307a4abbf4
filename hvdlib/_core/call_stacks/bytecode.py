"""Reads a function's basic blocks. Source text is no alternative: a program need not have any."""

from __future__ import annotations

import dis
import re
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from types import CodeType, FunctionType, ModuleType

# Where paths end. The function's caller goes on after RETURN, and may not after QUIT.
RETURN, QUIT = -1, -2

_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)
_ALWAYS_JUMPS = {"JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"}
_RETURNS = {"RETURN_VALUE", "RETURN_CONST"}
_RAISES = {"RAISE_VARARGS", "RERAISE"}
_QUITTING_NAMES = {"exit", "_exit", "quit", "abort", "Abort", "SystemExit", "fail"}
# What a guard such as `if hvd.size() == 1: return x` reads. It comes out the same at every call.
_JOB_FACTS = re.compile(r"(?i)(get_)?world_size|(is_)?distributed")
_STARTS_OR_ENDS_A_JOB = {"init", "shutdown", "init_process_group", "destroy_process_group"}


@dataclass
class Block:
    """Its first and last offset, and the first offsets of the blocks that can run next.

    Exceptions are no edges, so a handler has no predecessor, and a failure no successor.
    """

    first: int
    last: int
    successors: list[int] = field(default_factory=list)
    calls: bool = False
    iterates: bool = False  # it heads a `for` loop, and its last successor leaves that
    guards: bool = False  # it branches on facts of the job alone
    stores: set[str] = field(default_factory=set)  # variables that take a call's result
    tests: str | None = None  # the last variable that it stores, if that is such a one


class Bytecode:
    """A *position* is an instruction's offset, and the same for all copies of one call."""

    def __init__(self, code: CodeType, namespace: Mapping[str, object]) -> None:
        # `dis` would print every constant.
        bare = code.replace(co_consts=(None,) * len(code.co_consts))
        self._steps = list(dis.get_instructions(bare))
        self._offsets = [step.offset for step in self._steps]
        self._lines = {
            offset: line or 0
            for start, end, line in code.co_lines()
            for offset in range(start, end, 2)
        }
        self._originals = self._find_copies()
        self.blocks = self._split(namespace)
        self._firsts = sorted(self.blocks)
        self._loads = self._find_loads(namespace)
        self._note_data(namespace, _STARTS_OR_ENDS_A_JOB.isdisjoint(code.co_names))

    def position(self, last_instruction: int) -> int:
        index = max(bisect_right(self._offsets, last_instruction) - 1, 0)
        # Python 3.11 makes some calls one instruction early.
        offset = self._offsets[index + (self._steps[index].opname == "PRECALL")]
        return self._originals.get(offset, offset)

    def block_at(self, position: int) -> int:
        return self._firsts[bisect_right(self._firsts, position) - 1]

    def names_at(self, position: int) -> set[tuple[str, str]]:
        """The (owner, name) pairs that a call's first lines load, among them the callee's.

        The owner is "" for a variable or a module's attribute, "self", or "other".
        """
        step = self._steps[bisect_right(self._offsets, position) - 1]
        if not _is_call(step):
            return set()
        line = self._lines.get(position, 0)
        last = (step.positions and step.positions.end_lineno) or line
        return {load for each in range(line, last + 1) for load in self._loads.get(each, ())}

    def last_line_calling(self, name: str) -> int:
        """The first offset of the last line that names a function."""
        last = max(line for line, loads in self._loads.items() if name in {n for _, n in loads})
        return min(offset for offset, line in self._lines.items() if line == last)

    def _find_copies(self) -> dict[int, int]:
        """The compiler repeats `while` conditions, `finally` clauses and short endings."""
        first_seen: dict[Hashable, int] = {}
        originals = {}
        for step in filter(_is_call, self._steps):
            source = step.positions, step.opcode, step.arg
            originals[step.offset] = first_seen.setdefault(source, step.offset)
        copies = Counter(originals.values())
        return {offset: first for offset, first in originals.items() if copies[first] > 1}

    def _split(self, namespace: Mapping[str, object]) -> dict[int, Block]:
        targets = {step.argval for step in self._steps if step.opcode in _JUMPS}
        blocks: list[Block] = []
        ended, quits, fails = True, False, False
        for step, following in zip(self._steps, [*self._offsets[1:], QUIT], strict=True):
            if ended:
                blocks.append(Block(step.offset, step.offset))
                fails = False
            block, name = blocks[-1], step.opname
            block.last = step.offset
            block.calls |= _is_call(step)
            block.iterates = name == "FOR_ITER"
            quits |= _may_quit(step, namespace)
            fails |= _names_an_error(step)
            if name in _RETURNS:
                block.successors.append(RETURN)
            elif name not in _ALWAYS_JUMPS and name not in _RAISES:
                block.successors.append(following)
            if step.opcode in _JUMPS and name != "END_ASYNC_FOR":
                block.successors.append(step.argval)
            # A generator need not be resumed, and a `raise` of anything but an error steers.
            steers = name == "RAISE_VARARGS" and step.arg != 0 and not fails
            ends_statement = name == "POP_TOP" or name in _RETURNS or name in _RAISES
            if steers or name == "YIELD_VALUE" or (quits and ends_statement):
                block.successors.append(QUIT)
                quits = False
            is_alone = step.offset in self._originals or following in self._originals
            ended = block.successors != [following] or following in targets or is_alone
            if not ended:
                block.successors.clear()
        return self._merge_copies(blocks)

    def _merge_copies(self, blocks: list[Block]) -> dict[int, Block]:
        merged: dict[int, Block] = {}
        for block in blocks:
            block.successors = [self._originals.get(each, each) for each in block.successors]
            if (first := self._originals.get(block.first, block.first)) in merged:
                merged[first].successors += block.successors
            else:
                merged[first] = block
        return merged

    def _note_data(self, namespace: Mapping[str, object], keeps_job: bool) -> None:
        # Common names, which are the job's facts only as a module's function or a variable.
        functions = {"size", "is_initialized"} if keeps_job else {"size"}
        variables = {"size"}
        read: dict[int, list[bool]] = defaultdict(list)  # by line: which values are the job's facts
        for before, step in zip([self._steps[0], *self._steps], self._steps, strict=False):
            block = self.blocks[self.block_at(step.offset)]
            facts = read[self._lines.get(step.offset, 0)]
            if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                of_module = type(namespace.get(_loaded_name(before) or "")) is ModuleType
                facts[-1:] = [_is_job_fact(step.argval, functions if of_module else set())]
            elif step.opname.startswith("LOAD_") and "CONST" not in step.opname:
                if type(step.argval) is not int:
                    facts.append(_is_job_fact(str(step.argval), variables))
            elif step.opname.startswith("STORE_"):
                if step.opname != "STORE_ATTR" and not (facts and all(facts)):
                    variables.discard(str(step.argval))
                block.tests = str(step.argval) if _is_call(before) else None
                block.stores.update(filter(None, [block.tests]))
            elif "JUMP" in step.opname and "_IF_" in step.opname:
                block.guards = bool(facts) and all(facts)

    def _find_loads(self, namespace: Mapping[str, object]) -> dict[int, set[tuple[str, str]]]:
        loads = defaultdict(set)
        variable = None
        for step in self._steps:
            if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                is_module = type(namespace.get(variable or "")) is ModuleType
                owner = "" if is_module else "self" if variable == "self" else "other"
                loads[self._lines.get(step.offset, 0)].add((owner, step.argval))
                variable = None
            elif (variable := _loaded_name(step)) is not None:
                # A decorator or an alias gives the function a name other than its code's.
                value = namespace.get(variable)
                name = value.__code__.co_name if type(value) is FunctionType else variable
                loads[self._lines.get(step.offset, 0)] |= {("", variable), ("", name)}
        return loads


def _is_call(step: dis.Instruction) -> bool:
    return step.opname.startswith("CALL") and not step.opname.startswith("CALL_INTRINSIC")


def _is_job_fact(name: str, others: set[str]) -> bool:
    return name in others or bool(_JOB_FACTS.fullmatch(name))


def _loaded_name(step: dis.Instruction) -> str | None:
    return step.argval if step.opname.startswith("LOAD_") and type(step.argval) is str else None


def _may_quit(step: dis.Instruction, namespace: Mapping[str, object]) -> bool:
    if (name := _loaded_name(step)) is None:
        return False
    value = namespace.get(name)
    if type(value) is not FunctionType:
        return name in _QUITTING_NAMES or name == "ArgumentParser" or name.endswith("parser")
    code = value.__code__
    never_returns = _RETURNS.isdisjoint(dis.opname[opcode] for opcode in code.co_code[::2])
    return never_returns or not _QUITTING_NAMES.isdisjoint(code.co_names)


def _names_an_error(step: dis.Instruction) -> bool:
    is_assertion = step.opname in ("LOAD_ASSERTION_ERROR", "LOAD_COMMON_CONSTANT")
    return is_assertion or (_loaded_name(step) or "").endswith(("Error", "Exception"))
