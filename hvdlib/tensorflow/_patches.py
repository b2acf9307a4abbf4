"""Every private API of TensorFlow that hvdlib uses, and every patch that it makes.

A release that lacks one of them is refused by name. docs/tensorflow.md lists them.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import functools
import importlib
import inspect
import sys
import threading
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

try:
    import tensorflow as tf
except ModuleNotFoundError as error:
    if error.name != "tensorflow":
        raise
    raise ModuleNotFoundError(
        "hvdlib.tensorflow needs TensorFlow: pip install 'tensorflow>=2.16'", name="tensorflow"
    ) from None

if tuple(map(int, tf.__version__.split(".")[:2])) < (2, 16):
    raise ImportError(
        f"hvdlib.tensorflow needs TensorFlow 2.16 or later, not {tf.__version__}: "
        "pip install 'tensorflow>=2.16'"
    )


def unsupported(problem: str) -> ImportError:
    return ImportError(f"hvdlib does not support TensorFlow {tf.__version__}: {problem}")


def find(module: str, path: str) -> Any:
    """The object at `path` in `tensorflow.python.<module>`."""
    try:
        found = importlib.import_module(f"tensorflow.python.{module}")
        return functools.reduce(getattr, path.split("."), found)
    except (ImportError, AttributeError) as error:
        raise unsupported(f"it lacks tensorflow.python.{module}.{path}") from error


# Any of TensorFlow's extension modules leads to the C API.
LIBRARY: str = find("client._pywrap_tf_session", "__file__")

# (op_type, **inputs and attributes) -> (_, _, operation, _)
_apply_op = find("framework.op_def_library", "_apply_op_helper")
# (op_type, inputs, flat tuple of attribute names and values, outputs)
record_gradient: Callable[..., None] = find("eager.backprop", "record_gradient")
is_recording: Callable[[], bool] = find("eager.backprop", "_must_record_gradient")
is_saving: Callable[[], bool] = find("saved_model.save_context", "in_save_context")
is_compiled: Callable[[Any], bool] = find("ops.control_flow_util", "GraphOrParentsInXlaContext")
source_stack: Callable[[], Iterable[Any]] = find("util.tf_stack", "extract_stack")
# A base class whose objects are checkpointed as the one that its __init__ was given.
CheckpointedAsAnother = find("trackable.base_delegate", "DelegatingTrackableMixin")
find("training.optimizer", "Optimizer._create_or_restore_slot_variable")

_FuncGraph = find("framework.func_graph", "FuncGraph")
_create_op = find("framework.func_graph", "FuncGraph._create_op_internal")
_get_function = find("framework.ops", "Graph._get_function")
_graph_of = find("eager.polymorphic_function.atomic_function", "AtomicFunction.graph").fget
_add_control_inputs = find("framework.ops", "Operation._add_control_inputs")
_Dependencies = find("framework.auto_control_deps", "AutomaticControlDependencies")
_run_independently = find(
    "framework.auto_control_deps", "AutomaticControlDependencies.run_independently"
)
_DoNotConvert = find("autograph.core.config", "DoNotConvert")
find("autograph.core.config", "CONVERSION_RULES")
# The code of the frame within which a function is traced.
TRACER = find("framework.func_graph", "func_graph_from_py_func.__code__")
ConcreteFunction = find("eager.polymorphic_function.concrete_function", "ConcreteFunction")
find("eager.polymorphic_function.concrete_function", "ConcreteFunction._call_flat")
_Cache = find("eager.polymorphic_function.tracing_compilation", "function_cache_lib.FunctionCache")
Function = find("eager.polymorphic_function.polymorphic_function", "Function")
read_only_inputs: Callable[[tf.Graph], Iterable[int]] = find(
    "framework.auto_control_deps_utils", "get_read_only_resource_input_indices_graph"
)
# Without the checks of the public functions, which take longer than the calls themselves.
read_handle = find("ops.gen_resource_variable_ops", "read_variable_op")
is_eager: Callable[[], bool] = find("eager.context", "executing_eagerly")
EagerTensor = find("framework.ops", "EagerTensor")
_context = find("eager.context", "context")
find("eager.context", "Context.device_name")
# Unlike tf.Variable, it may be called in any trace of a function, and not only in the first.
new_variable = find("ops.resource_variable_ops", "ResourceVariable")


def adopt(array: Any) -> tf.Tensor:
    """For an array that nobody will write again. `tf.constant` would copy it even if aligned."""
    context = _context()
    context.ensure_initialized()
    return EagerTensor(array, context.device_name, None)


def create_op(op_type: str, arguments: dict[str, Any]) -> tf.Operation:
    return _apply_op(op_type, **arguments)[2]


def run_in_any_order(operation: tf.Operation) -> None:
    """It still always runs, but `tf.function` does not chain it to the other stateful ops."""
    try:
        manager = operation.graph.experimental_acd_manager
    except AttributeError as error:
        raise unsupported("its graphs lack experimental_acd_manager") from error
    if manager is not None:
        _run_independently(manager, operation)


def run_after(operation: tf.Operation, earlier: Iterable[tf.Operation]) -> None:
    _add_control_inputs(operation, list(earlier))


def function_graph(caller: tf.Graph, name: str) -> tf.Graph | None:
    """The graph from which a function that `caller` uses was made."""
    function = _get_function(caller, name)
    return _graph_of(function) if hasattr(type(function), "graph") else None


def observe_function_ops(observer: Callable[[tf.Operation], None]) -> None:
    """From now on, `observer` sees each op just after it is added to a function's graph."""
    plain = _FuncGraph._create_op_internal

    @functools.wraps(plain)
    def create(*args: Any, **kwargs: Any) -> tf.Operation:
        operation = plain(*args, **kwargs)
        observer(operation)
        return operation

    _FuncGraph._create_op_internal = create


def observe_v1_ops(observer: Callable[[tf.Operation], None]) -> None:
    """The same for graphs that are no function's."""
    plain = tf.Graph._create_op_internal

    @functools.wraps(plain)
    def create(graph: tf.Graph, *args: Any, **kwargs: Any) -> tf.Operation:
        operation = plain(graph, *args, **kwargs)
        if not isinstance(graph, _FuncGraph):
            observer(operation)
        return operation

    tf.Graph._create_op_internal = create


def observe_ends_of_traces(observer: Callable[[], None]) -> None:
    """When `observer` is called, the function has its outputs, and can still take nodes."""
    plain = _Dependencies.__exit__

    @functools.wraps(plain)
    def leave(manager: Any, kind: Any, *error: Any) -> Any:
        if kind is None:
            observer()
        return plain(manager, kind, *error)

    _Dependencies.__exit__ = leave


def wrap_calls(decorate: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Decorates the method through which every concrete function is called, also in a trace."""
    plain = ConcreteFunction._call_flat
    ConcreteFunction._call_flat = functools.wraps(plain)(decorate(plain))


def wrap_eager_calls(wrapper: Callable[[tf.Graph, Callable[[], Any]], Any]) -> None:
    """`wrapper` gets the graph of each function that is about to run, and a way to run it."""

    def decorate(plain: Callable[..., Any]) -> Callable[..., Any]:
        def call(function: Any, *args: Any, **kwargs: Any) -> Any:
            run = functools.partial(plain, function, *args, **kwargs)
            return wrapper(function.graph, run) if is_eager() else run()

        return call

    wrap_calls(decorate)


def retrace_if(is_stale: Callable[[tf.Graph], bool]) -> None:
    plain = _Cache.lookup

    @functools.wraps(plain)
    def lookup(*args: Any, **kwargs: Any) -> Any:
        found = plain(*args, **kwargs)
        return None if isinstance(found, ConcreteFunction) and is_stale(found.graph) else found

    _Cache.lookup = lookup


def traces_of(function: Any) -> Any:
    """The cache of a `tf.function`, which has `values()` and `clear()`."""
    return function._function_cache


def was_loaded(graph: tf.Graph) -> bool:
    """Whether a function's graph was restored from a file."""
    return graph._output_names is not None


def wrap_name_scopes(wrapper: Callable[[Any, tf.Graph, Any, FrameType], Any]) -> None:
    """`wrapper` gets the plain `Graph.name_scope`, its two arguments, and the caller's frame."""
    plain = tf.Graph.name_scope

    @functools.wraps(plain)
    def name_scope(graph: tf.Graph, name: Any) -> Any:
        return wrapper(plain, graph, name, sys._getframe(1))

    tf.Graph.name_scope = name_scope


def edit_saved_graphs(edit: Callable[[Any], None]) -> None:
    """`edit` gets each MetaGraphDef that `tf.saved_model.save` is about to write."""
    build = find("saved_model.save", "_build_meta_graph")

    @functools.wraps(build)
    def build_and_edit(*arguments: Any, **options: Any) -> Any:
        built = build(*arguments, **options)
        if not (isinstance(built, tuple) and isinstance(built[0], tf.compat.v1.MetaGraphDef)):
            raise unsupported("its _build_meta_graph returns no MetaGraphDef")
        edit(built[0])
        return built

    find("saved_model.save", "__dict__")["_build_meta_graph"] = build_and_edit


def wrap_unknown_error(decorate: Callable[[Any], Any]) -> None:
    """Decorates the constructor of `UnknownError`, and adds no Python code before `decorate`'s."""
    plain = tf.errors.UnknownError.__init__
    # Pickling needs the signature. A cache of size 0 is a native method that can carry one.
    method: Any = functools.lru_cache(0)(decorate(plain))
    method.__signature__ = inspect.signature(plain)
    tf.errors.UnknownError.__init__ = method


def observe_signal_handlers(observer: Callable[[int], None]) -> None:
    """`observer` gets the number of each signal whose handler the program has just set."""
    plain = _signal.signal

    @functools.wraps(plain)
    def set_handler(number: int, handler: object, /) -> object:
        previous = plain(number, handler)
        observer(number)
        return previous

    _signal.signal = set_handler


def main_thread_frame() -> FrameType | None:
    return sys._current_frames().get(threading.main_thread().ident or 0)


def restore_slot_variable(optimizer: Any, *args: Any, **kwargs: Any) -> None:
    optimizer._create_or_restore_slot_variable(*args, **kwargs)


def unwrapped(variable: Any) -> Any:
    """The `tf.Variable` within a variable of Keras 3. Anything else is returned as it is."""
    inner = None if isinstance(variable, tf.Variable) else getattr(variable, "_value", None)
    return inner if isinstance(inner, tf.Variable) else variable


def serial_number(variable: tf.Variable) -> int:
    """Greater for an eager variable that was made later. In a v1 graph the name tells."""
    return int(getattr(getattr(variable, "_handle", None), "_id", 0))


def has_handle(variable: tf.Variable, tensor: tf.Tensor) -> bool:
    return getattr(variable, "_handle", None) is tensor


def exempt_from_autograph(package: str) -> None:
    config = vars(importlib.import_module("tensorflow.python.autograph.core.config"))
    config["CONVERSION_RULES"] = (_DoNotConvert(package), *config["CONVERSION_RULES"])
