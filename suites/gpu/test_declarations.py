"""hvdlib's own declarations of the CUDA driver and NCCL, against NVIDIA's files."""

import re
import shutil
from pathlib import Path

import pytest

import hvdlib
from gpu.toolchain import HERE, ROOT, WHEELS, compile_, headers

pytestmark = pytest.mark.ranks(1)


def check(native, include):
    return compile_("-fsyntax-only", f"-I{native}", HERE / "declarations.cc", include=include)


def test_they_agree_with_the_headers_in_the_wheels():
    done = check(ROOT / "native", headers())
    assert done.returncode == 0, done.stderr


def test_they_agree_with_the_installed_toolkit():
    toolkit = Path("/usr/local/cuda/include")
    if not (toolkit / "cuda.h").exists():
        pytest.skip("no CUDA toolkit is installed")
    nccl = [folder for folder in headers() if (folder / "nccl.h").exists()]
    done = check(ROOT / "native", [toolkit, *nccl])
    assert done.returncode == 0, done.stderr


def test_wrong_declarations_would_be_noticed(tmp_path):
    (tmp_path / "transport/cuda").mkdir(parents=True)
    shutil.copy(ROOT / "native/transport/cuda/nccl_api.h", tmp_path / "transport/cuda")
    text = (ROOT / "native/transport/cuda/cuda_api.h").read_text()
    text = text.replace("Result(Event, Stream)", "Result(Stream, Event)")
    (tmp_path / "transport/cuda/cuda_api.h").write_text(
        text.replace("cuStreamDestroy_v2", "cuStreamDestroy")
    )
    failed = re.findall(
        r"static.assert(?:ion)? failed.*?(cu\w+)", check(tmp_path, headers()).stderr
    )
    assert set(failed) == {"cuEventRecord", "cuStreamDestroy"}


def test_the_real_nccl_has_every_function(launch):
    [header] = [path for folder in headers() for path in folder.glob("nccl.h")]
    version = int(re.search(r"#define NCCL_VERSION_CODE (\d+)", header.read_text())[1])
    library = WHEELS / "nccl/lib/libnccl.so.2"
    job = launch(lambda _: hvdlib.nccl_built(), 1, "alone", nccl_library=library)
    assert job.succeed() == [version]
