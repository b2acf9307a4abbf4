"""Each private API of TensorFlow in use: what it must do, and the message without it.

On a new release of TensorFlow these point at the cause, where other tests would only hang.
"""

import importlib
import re
import runpy

import pytest
import tensorflow as tf

from hvdlib.tensorflow import _patches
from hvdlib.tensorflow._ops import registration

pytestmark = pytest.mark.ranks(1)
NAMES_THE_VERSION = re.escape(f"hvdlib does not support TensorFlow {tf.__version__}: ")

PRIVATE = [
    ("client._pywrap_tf_session", "__file__"),
    ("framework.op_def_library", "_apply_op_helper"),
    ("eager.backprop", "record_gradient"),
    ("eager.backprop", "_must_record_gradient"),
    ("saved_model.save_context", "in_save_context"),
    ("ops.control_flow_util", "GraphOrParentsInXlaContext"),
    ("util.tf_stack", "extract_stack"),
    ("trackable.base_delegate", "DelegatingTrackableMixin"),
    ("training.optimizer", "Optimizer._create_or_restore_slot_variable"),
    ("framework.func_graph", "FuncGraph"),
    ("framework.func_graph", "FuncGraph._create_op_internal"),
    ("framework.ops", "Graph._get_function"),
    ("eager.polymorphic_function.atomic_function", "AtomicFunction.graph"),
    ("framework.ops", "Operation._add_control_inputs"),
    ("framework.auto_control_deps", "AutomaticControlDependencies"),
    ("framework.auto_control_deps", "AutomaticControlDependencies.run_independently"),
    ("autograph.core.config", "DoNotConvert"),
    ("autograph.core.config", "CONVERSION_RULES"),
    ("framework.func_graph", "func_graph_from_py_func.__code__"),
    ("eager.polymorphic_function.concrete_function", "ConcreteFunction"),
    ("eager.polymorphic_function.concrete_function", "ConcreteFunction._call_flat"),
    ("eager.polymorphic_function.tracing_compilation", "function_cache_lib.FunctionCache"),
    ("eager.polymorphic_function.polymorphic_function", "Function"),
    ("framework.auto_control_deps_utils", "get_read_only_resource_input_indices_graph"),
    ("ops.gen_resource_variable_ops", "read_variable_op"),
    ("eager.context", "executing_eagerly"),
    ("framework.ops", "EagerTensor"),
    ("eager.context", "context"),
    ("eager.context", "Context.device_name"),
    ("ops.resource_variable_ops", "ResourceVariable"),
]
# Looked up when they are patched. The suite of saved models removes them.
FOR_SAVING = [("saved_model.save", "_build_meta_graph"), ("saved_model.save", "__dict__")]


def trace(function, **options):
    return tf.function(function, autograph=False, **options).get_concrete_function()


def test_the_list_is_complete():
    with open(_patches.__file__) as source:
        found = re.findall(r'find\(\s*"([\w.]+)", "([\w.]+)"', source.read())
    assert found == PRIVATE + FOR_SAVING


@pytest.mark.parametrize(("module", "path"), PRIVATE, ids=[path for _, path in PRIVATE])
def test_a_missing_one_is_named_with_the_version(monkeypatch, module, path):
    owner = importlib.import_module(f"tensorflow.python.{module}")
    if "." in path:
        monkeypatch.setattr(owner, path.partition(".")[0], object)
    else:
        monkeypatch.delattr(owner, path)
    with pytest.raises(ImportError, match=f"{NAMES_THE_VERSION}it lacks .*{module}.{path}$"):
        runpy.run_path(_patches.__file__)


def test_a_function_that_cannot_release_an_op_from_its_order_is_named_with_the_version():
    def function():
        operation = tf.print("")
        del operation.graph.experimental_acd_manager
        _patches.run_in_any_order(operation)

    with pytest.raises(ImportError, match=f"{NAMES_THE_VERSION}.*experimental_acd_manager"):
        trace(function)


def test_an_op_is_made_by_its_type_and_recorded_on_a_tape():
    def function():
        x = tf.constant(3.0)
        assert not _patches.is_recording()
        with tf.GradientTape() as tape:
            tape.watch(x)
            assert _patches.is_recording()
            y = _patches.create_op("Square", {"x": x}).outputs[0]
            _patches.record_gradient("Square", [x], (), [y])
        return y, tape.gradient(y, x)

    assert trace(function)() == (9, 6)


def test_stateful_ops_are_released_from_their_order_and_given_another():
    made = []

    def function():
        made.extend(tf.timestamp().op for _ in range(4))
        for operation in made[1:3]:
            _patches.run_in_any_order(operation)
        _patches.run_after(made[1], [made[2]])

    graph = trace(function).graph
    assert [operation.control_inputs for operation in made] == [[], [made[2]], [], [made[0]]]
    assert set(graph.control_outputs) == set(made)


def test_the_ops_of_a_function_are_observed_and_its_callees_found(monkeypatch):
    monkeypatch.setattr(_patches._FuncGraph, "_create_op_internal", _patches._create_op)
    callee, seen = trace(tf.timestamp), []
    _patches.observe_function_ops(seen.append)
    graph = trace(lambda: callee()).graph
    assert [operation.type for operation in seen[:2]] == ["StatefulPartitionedCall", "Identity"]
    assert _patches.function_graph(graph, seen[0].get_attr("f").name) is callee.graph


@pytest.mark.parametrize("compiled", [False, True])
def test_tracing_for_xla_is_recognised(compiled):
    answers = []
    inner = lambda: answers.append(_patches.is_compiled(tf.compat.v1.get_default_graph()))  # noqa: E731
    trace(lambda: trace(inner)(), jit_compile=compiled)
    assert answers == [compiled]


def test_tracing_for_a_saved_model_is_recognised(tmp_path):
    module, answers = tf.Module(), []
    module.function = tf.function(lambda: answers.append(_patches.is_saving()), autograph=False)
    module.function()
    tf.saved_model.save(module, str(tmp_path), signatures={})
    assert answers == [False, True]


def test_the_stack_leads_back_from_autographs_copy():
    frames = []

    def function():
        frames.extend((frame.filename, frame.lineno) for frame in _patches.source_stack())

    tf.function(function)()
    assert (__file__, function.__code__.co_firstlineno + 1) in frames


def test_autograph_leaves_the_library_alone():
    from tensorflow.python.autograph.impl.conversion import is_allowlisted

    assert is_allowlisted(registration.install)
    assert not is_allowlisted(trace)
