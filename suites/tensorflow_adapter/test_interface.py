"""Names, signatures and imports."""

import importlib.util
import inspect
import subprocess
import sys

import pytest

import hvdlib
import hvdlib.tensorflow as hvd

pytestmark = pytest.mark.ranks(1)

DEVICES = "device_dense='', device_sparse='', compression=NONE"
SCALES = "prescale_factor=1.0, postscale_factor=1.0"
ALLREDUCE = f"average=None, {DEVICES}, op=None, {SCALES}"
MOVES = "name=None, ignore_name_scope=False, process_set=G"
SCATTERS = "device_dense='', compression=NONE, op=0"
OBJECTS = "session=None, name=None, process_set=G"
GROUPS = "num_groups=0, groups=None, process_set=G"
TAPE = f"gradtape, {DEVICES}, sparse_as_dense=False, op=0, gradient_predivide_factor=1.0, {GROUPS}"
GRADIENT = "self, target, sources, output_gradients=None, use_generic_names=False"

SIGNATURES = {
    "allreduce": f"tensor, {ALLREDUCE}, name=None, process_set=G, ignore_name_scope=False",
    "grouped_allreduce": f"tensors, {ALLREDUCE}, process_set=G, ignore_name_scope=False, name=None",
    "allgather": f"tensor, {MOVES}",
    "grouped_allgather": f"tensors, {MOVES}",
    "broadcast": f"tensor, root_rank, {MOVES}",
    "broadcast_": "variables, root_rank, name=None, process_set=G",
    "alltoall": f"tensor, splits=None, {MOVES}",
    "reducescatter": (
        f"tensor, {SCATTERS}, name=None, process_set=G, ignore_name_scope=False, {SCALES}"
    ),
    "grouped_reducescatter": f"tensors, {SCATTERS}, process_set=G, {SCALES}",
    "join": "",
    "size_op process_set_included_op": "process_set_id=0, name=None",
    "rank_op local_rank_op local_size_op": "name=None",
    "broadcast_variables": "variables, root_rank, process_set=G, inplace=False",
    "broadcast_global_variables": "root_rank",
    "BroadcastGlobalVariablesHook": "root_rank, device=''",
    "broadcast_object": f"obj, root_rank=0, {OBJECTS}",
    "broadcast_object_fn": f"root_rank=0, {OBJECTS}",
    "allgather_object": f"obj, {OBJECTS}",
    "SyncBatchNormalization.__init__": "self, fused=False",
    "DistributedGradientTape": f"{TAPE}, scale_local_gradients=True",
    "PartialDistributedGradientTape": f"{TAPE}, local_layers=None, scale_local_gradients=True",
    "DistributedGradientTape.gradient": GRADIENT,
    "DistributedGradientTape.get_local_and_global_gradients": GRADIENT,
    "DistributedGradientTape.register_local_source": "self, source",
    "DistributedOptimizer": (
        f"optimizer, name=None, use_locking=False, {DEVICES}, sparse_as_dense=False, "
        "backward_passes_per_step=1, op=0, gradient_predivide_factor=1.0, "
        f"average_aggregated_gradients=False, {GROUPS}, scale_local_gradients=True"
    ),
}

BASICS = """
    init shutdown is_initialized rank size local_rank local_size cross_rank cross_size
    is_homogeneous mpi_built gloo_built ddl_built ccl_built cuda_built rocm_built nccl_built
    mpi_enabled gloo_enabled mpi_threads_supported start_timeline stop_timeline Average Sum Adasum
    Min Max Product Compression ProcessSet global_process_set add_process_set remove_process_set
"""


def spelled(path):
    """Without keyword-only parameters, which are hvdlib's additions."""
    function = hvd
    for name in path.split("."):
        function = getattr(function, name)
    short = {hvdlib.global_process_set: "G", hvd.Compression.none: "NONE"}
    return ", ".join(
        p.name if p.default is p.empty else f"{p.name}={short.get(p.default, repr(p.default))}"
        for p in inspect.signature(function).parameters.values()
        if p.kind is p.POSITIONAL_OR_KEYWORD
    )


def test_signatures():
    expected = {name: text for names, text in SIGNATURES.items() for name in names.split()}
    assert {name: spelled(name) for name in expected} == expected


def test_the_basics_are_exported():
    assert set(BASICS.split()) <= set(hvd.__all__) <= set(vars(hvd))


def python(program):
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    return (done.stdout + done.stderr).splitlines()[-1]


def test_the_other_modules_never_import_tensorflow():
    adapters = "import hvdlib.torch, horovod.torch" if importlib.util.find_spec("torch") else ""
    program = (
        "import sys, hvdlib, hvdlib.compat; hvdlib.compat.install(); hvdlib.init()\n"
        f"{adapters}\n"
        "print(sorted({'hvdlib', 'keras', 'tensorflow'} & set(sys.modules)))"
    )
    assert python(program) == "['hvdlib']"


@pytest.mark.parametrize(
    ("stand_in", "module", "complaint"),
    [
        ("None", "hvdlib", "ModuleNotFoundError: hvdlib.tensorflow needs TensorFlow"),
        ("None", "horovod", "ModuleNotFoundError: hvdlib.tensorflow needs TensorFlow"),
        (
            "types.SimpleNamespace(__version__='2.15.0rc1')",
            "hvdlib",
            "ImportError: hvdlib.tensorflow needs TensorFlow 2.16 or later, not 2.15.0rc1",
        ),
    ],
    ids=["missing", "missing for horovod", "too old"],
)
def test_without_a_usable_tensorflow_the_install_line_is_given(stand_in, module, complaint):
    program = (
        "import sys, types, hvdlib.compat; hvdlib.compat.install()\n"
        f"sys.modules['tensorflow'] = {stand_in}\n"
        f"import {module}.tensorflow"
    )
    assert python(program) == f"{complaint}: pip install 'tensorflow>=2.16'"
