"""`hvdlib strip` refuses exactly the collectives that a signature depends on.

The models are saved from v1 graphs, which keep hvdlib's ops. Their functions and their functional
control flow are the same as a v2 model's.
"""

import contextlib
import subprocess

import pytest
import tensorflow as tf
from tensorflow.python.saved_model import save

import hvdlib.tensorflow as hvd
from jobs.job import tool
from saved_models.loading import foreign_ops, read_saved_model

pytestmark = pytest.mark.ranks(1)

v1 = tf.compat.v1


def tripled(x):
    return hvd.allreduce(x, op=hvd.Sum, postscale_factor=3.0)


def after(operation, x):
    with tf.control_dependencies([operation]):
        return tf.identity(x)


def either(condition, x):
    return tf.cond(condition, lambda: tripled(x), lambda: x + 0)


def case(index, x):
    return tf.switch_case(index, [lambda: x + 0, lambda: tripled(x), lambda: x + 0])


def swapping(x):
    """The collective reaches the first value only in the second round."""
    return tf.while_loop(lambda i, *_: i < 2, lambda i, _, b: (i + 1, b, tripled(b)), (0, x, x))[1]


def beside(x):
    return tf.while_loop(lambda i, *_: i < 2, lambda i, a, b: (i + 1, a, tripled(b)), (0, x, x))


def from_dataset(x):
    return tf.data.Dataset.from_tensors(x).map(tripled).get_single_element()


def write_in_function(x, weight):
    weight.assign(tripled(x))
    return x


def write_if(condition, weight):
    return tf.cond(condition, lambda: tf.group(weight.assign(5.0)), tf.no_op)


def training():
    return v1.placeholder_with_default(False, [], "training")


# Each takes the signature's input and a variable, and gives its output.
DEPENDENT = {
    "output": lambda x, w: tripled(x) + 1,
    "size": lambda x, w: x * tf.cast(hvd.size_op(), x.dtype),
    "nested calls": lambda x, w: tf.function(lambda x: tf.function(tripled)(x))(x),
    "second result": lambda x, w: tf.function(lambda x: (x, tripled(x)))(x)[1],
    "argument": lambda x, w: tf.function(lambda a, b: b + 1)(x, tripled(x)),
    "branch": lambda x, w: either(x > 0, x),
    "constant branch": lambda x, w: either(tf.logical_not(training()), x),
    "condition": lambda x, w: tf.cond(tripled(x) > 0, lambda: 1.0, lambda: 2.0),
    "case": lambda x, w: case(tf.cast(x, tf.int32), x),
    "loop": lambda x, w: swapping(x),
    "trip count": lambda x, w: tf.while_loop(lambda i: i < hvd.size_op(), lambda i: [i + 1], [0]),
    "dataset": lambda x, w: from_dataset(x),
    "write": lambda x, w: after(w.assign(tripled(x)), x),
    "write to a ref": lambda x, w: after(
        v1.Variable(0.0, use_resource=False).assign(tripled(x)), x
    ),
    "write in a function": lambda x, w: tf.function(write_in_function)(x, w),
    "conditional write": lambda x, w: after(write_if(tripled(x) > 0, w), x),
    "assertion": lambda x, w: after(tf.Assert(hvd.size_op() > 1, [x]), x),
}
# All of these return x.
INDEPENDENT = {
    "train op": lambda x, w: (w.assign(tripled(x)), x + 0 * w)[1],
    "control edge": lambda x, w: after(tripled(x) + 1, x),
    "first result": lambda x, w: tf.function(lambda x: (x, tripled(x)))(x)[0],
    "unused argument": lambda x, w: tf.function(lambda a, b: a + 0)(x, tripled(x)),
    "training branch": lambda x, w: either(training(), x),
    "training argument": lambda x, w: tf.function(either)(training(), x),
    "other case": lambda x, w: tf.function(case)(tf.constant(7), x),
    "other loop variable": lambda x, w: beside(x)[1],
}


@pytest.fixture(params=["functional", "Switch and Merge"])
def control_flow(request):
    before = v1.control_flow_v2_enabled()
    choose = {True: v1.enable_control_flow_v2, False: v1.disable_control_flow_v2}
    choose[request.param == "functional"]()
    yield
    choose[before]()


@pytest.fixture
def model(tmp_path):
    def make(compute, tags=("serve",), feeds=(), main_op=None, as_text=False):
        with tf.Graph().as_default() as graph, v1.Session() as session:
            x = v1.placeholder(tf.float32, [], "x")
            weight = v1.Variable(2.0, use_resource=True, name="weight")
            y = tf.identity(tf.nest.flatten(compute(x, weight))[0], "y")
            inputs = {name: graph.get_tensor_by_name(f"{name}:0") for name in ("x", *feeds)}
            signatures = {"predict": v1.saved_model.predict_signature_def(inputs, {"y": y})}
            session.run(v1.global_variables_initializer())
            builder = v1.saved_model.Builder(str(tmp_path / "model"))
            builder.add_meta_graph_and_variables(
                session, tags, signatures, main_op=main_op and main_op(weight)
            )
            builder.save(as_text)
        assert foreign_ops(tmp_path / "model")
        return tmp_path / "model"

    return make


@pytest.fixture
def error_of(strip, tmp_path):
    def run(source):
        error = strip(source, tmp_path / "copy", status=1).err
        assert list(tmp_path.iterdir()) == [source]
        return error

    return run


@contextlib.contextmanager
def loaded(folder, tag="serve"):
    assert foreign_ops(folder) == []
    with tf.Graph().as_default(), v1.Session() as session:
        v1.saved_model.load(session, [tag], str(folder))
        yield session


@pytest.mark.parametrize("name", DEPENDENT)
def test_what_a_signature_depends_on_is_refused(model, error_of, control_flow, name):
    headline, collective, reason = error_of(model(DEPENDENT[name])).splitlines()
    assert headline == "hvdlib strip: wrote nothing, because of 1 collective op"
    assert collective.startswith("  Hvdlib")
    assert reason == "    cannot be removed: signature 'predict' depends on it"


@pytest.mark.parametrize("name", INDEPENDENT)
def test_anything_else_is_replaced(model, strip, control_flow, tmp_path, name):
    strip(model(INDEPENDENT[name]), tmp_path / "copy")
    with loaded(tmp_path / "copy") as session:
        assert session.run("y:0", {"x:0": 5}) == 5


def test_replacements_work_within_loops_and_branches(model, strip, control_flow, tmp_path):
    def compute(x, weight):
        def step(i, x):
            return i + hvd.size_op(), either(i > 0, tf.reduce_sum(hvd.allgather(x)))

        tf.identity(tf.while_loop(lambda i, _: i < 3, step, (0, x))[1], "ninefold")
        return x

    strip(model(compute, as_text=True), tmp_path / "copy")
    with loaded(tmp_path / "copy") as session:
        assert session.run("ninefold:0", {"x:0": 5}) == 45


def test_a_control_edge_through_a_collective_is_kept(model, strip, tmp_path):
    def compute(x, weight):
        with tf.control_dependencies([weight.assign_add(1.0)]):
            return after(tripled(x), x)

    strip(model(compute), tmp_path / "copy")
    with loaded(tmp_path / "copy") as session:
        session.run("y:0", {"x:0": 5})
        assert session.run(v1.global_variables()) == [3]


def test_only_the_culprit_is_named(model, error_of, strip):
    def compute(x, weight):
        with tf.name_scope("harmless"):
            tripled(x)
        with tf.name_scope("culprit"):
            return tripled(x)

    source = model(compute)
    error, listing = error_of(source), strip("--check", source, status=1).out
    assert "HvdlibAllreduce 'culprit/" in error
    assert "harmless" not in error
    assert "'harmless/" in listing
    assert listing.count("cannot be removed") == 1


def test_a_switch_that_the_signature_feeds_is_not_constant(model, error_of):
    assert "'predict'" in error_of(model(INDEPENDENT["training branch"], feeds=["training"]))


def test_a_collective_before_a_fed_tensor_never_runs(model, strip, tmp_path):
    source = model(lambda x, w: tf.identity(tripled(x), "cut") + 1, feeds=["cut"])
    strip(source, tmp_path / "copy")


def test_a_collective_that_runs_at_load_is_refused(model, error_of):
    source = model(lambda x, w: x * w, main_op=lambda w: w.assign(tripled(w)).op)
    assert "the model's initialisation depends on it" in error_of(source)


def test_the_signatures_of_a_training_graph_do_not_serve(model, strip, tmp_path):
    strip(model(DEPENDENT["output"], tags=["train"]), tmp_path / "copy")
    with loaded(tmp_path / "copy", "train") as session:
        assert session.run("y:0", {"x:0": 5}) == 16


def test_an_unknown_op_is_refused(model, error_of):
    source = model(INDEPENDENT["train op"], as_text=True)
    file = source / "saved_model.pbtxt"
    file.write_text(file.read_text().replace("HvdlibAllreduce", "HvdlibFuture"))
    assert "does not know the op" in error_of(source)


def test_horovods_broadcast_in_place_is_a_write(horovod_models, error_of, tmp_path):
    saved = read_saved_model(horovod_models / "session")
    nodes = {node.name: node for node in saved.meta_graphs[0].graph_def.node}
    nodes["mul"].input.append("^share")
    (source := tmp_path / "model").mkdir()
    (source / "saved_model.pb").write_bytes(saved.SerializeToString())
    assert "HorovodBroadcastInplace 'share' in the main graph" in error_of(source)


def test_a_v2_signature_is_followed_into_its_functions(error_of, tmp_path, monkeypatch):
    monkeypatch.setattr(save, "_build_meta_graph", save._build_meta_graph.__wrapped__)
    module = tf.Module()
    module.sum = tf.function(tripled).get_concrete_function(tf.TensorSpec([]))
    tf.saved_model.save(module, str(tmp_path / "model"), module.sum)
    assert "signature 'serving_default' depends on it" in error_of(tmp_path / "model")


def test_the_command_works_where_the_ops_are_not_loaded(model, tmp_path):
    command = [tool("hvdlib"), "strip", model(INDEPENDENT["train op"]), tmp_path / "copy"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert (done.returncode, done.stderr) == (0, "")
    assert foreign_ops(tmp_path / "copy") == []
