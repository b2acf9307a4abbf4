"""Lists the public names with their signatures. Run it to rewrite `public_names.txt`."""

import importlib
import inspect
from pathlib import Path

RECORD = Path(__file__).with_suffix(".txt")
MODULES = [
    *("hvdlib", "hvdlib.elastic", "hvdlib.compat", "hvdlib.ray", "hvdtest"),
    *("hvdlib.torch", "hvdlib.torch.elastic"),
    *("hvdlib.tensorflow", "hvdlib.tensorflow.elastic", "hvdlib.tensorflow.keras"),
    *("hvdlib.keras", "hvdlib.keras.callbacks", "hvdlib.keras.elastic"),
]
# Left out of `__all__`, because `import *` would import Keras or hide a name of the program's.
UNLISTED = {
    "hvdlib": ["run"],
    "hvdlib.tensorflow": ["SyncBatchNormalization"],
    "hvdlib.tensorflow.elastic": ["TensorFlowKerasState"],
}
FROM_FIXTURES = {"Host", "Hosts", "SimulatedGpus", "World"}  # Programs do not construct these.


class _Text(str):
    __repr__ = str.__str__


def _shown(value):
    """A value without its state, or the private module that defines it."""
    if inspect.isclass(value) or inspect.isroutine(value):
        return _Text(value.__name__)
    is_literal = value is None or isinstance(value, int | float | str | tuple)
    return value if is_literal else _Text(f"<{type(value).__name__}>")


def _signature(function):
    signature = inspect.signature(function)
    parameters = [
        p.replace(
            annotation=p.empty, default=p.empty if p.default is p.empty else _shown(p.default)
        )
        for p in signature.parameters.values()
    ]
    return str(inspect.Signature(parameters))


def _members(cls):
    """Those that a program may use and that no framework's class has."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith(("hvdlib", "hvdtest"))]
    foreign = {name for base in cls.__mro__ if base not in ours for name in vars(base)}
    names = {name for base in ours for name in vars(base) if not name.startswith("_")}
    return sorted(names - foreign)


def _lines(name, value):
    if inspect.isclass(value):
        yield f"class {name}{'' if name in FROM_FIXTURES else _signature(value.__init__)}"
        for member in _members(value):
            found = getattr(value, member)
            yield f"{name}.{member}{_signature(found) if inspect.isroutine(found) else ''}"
    elif callable(value):
        yield f"{name}{_signature(value)}"
    else:
        yield f"{name} = {value:d}" if isinstance(value, int) else name


def listing(module_name):
    module = importlib.import_module(module_name)
    if module.__name__ != module_name:
        return [f"{module_name} = {module.__name__}"]
    names = sorted({*module.__all__, *UNLISTED.get(module_name, [])})
    return [line for name in names for line in _lines(name, getattr(module, name))]


def recorded(module_name):
    return RECORD.read_text().split(f"[{module_name}]\n")[1].split("\n\n")[0].splitlines()


if __name__ == "__main__":
    RECORD.write_text("\n".join("\n".join([f"[{m}]", *listing(m), ""]) for m in MODULES))
