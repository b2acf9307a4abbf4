"""What `hvdlib strip` accepts as SRC and DST, and what it leaves on disk."""

import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from hvdlib._cli import main
from saved_models.loading import foreign_ops

pytestmark = pytest.mark.ranks(1)


def snapshot(folder):
    paths = Path(folder).rglob("*")
    return {str(p.relative_to(folder)): p.is_file() and p.read_bytes() for p in paths}


@pytest.fixture(autouse=True)
def model(horovod_models, tmp_path, monkeypatch):
    """The folder `model`, in the current folder, which is also home."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    return shutil.copytree(horovod_models / "adam", tmp_path / "model")


@pytest.fixture
def refused(strip):
    def run(*arguments):
        before = snapshot(".")
        done = strip(*arguments, status=2)
        assert (snapshot("."), done.out) == (before, "")
        return done.err

    return run


@pytest.mark.parametrize(
    ("source", "destination", "written"),
    [
        ("model/", "copy/", "copy"),
        ("./model/variables/..", "model/../copy", "copy"),
        ("~/model", "~/copy", "copy"),
        ("model/saved_model.pb", "new/folders/1", "new/folders/1"),
        ("link", "model 2 é", "model 2 é"),
        ("model", "empty", "empty"),
    ],
)
def test_ordinary_paths(strip, model, source, destination, written):
    os.symlink("model", "link")
    os.mkdir("empty")
    before = snapshot(model)
    assert strip(source, destination).out.startswith(f"wrote {destination}, with 2 collective ops")
    assert snapshot(model) == before
    changed = {name for name, _ in snapshot(written).items() ^ before.items()}
    assert changed == {"saved_model.pb", "fingerprint.pb"}
    assert foreign_ops(written) == []
    assert os.stat(written).st_mode == os.stat("empty").st_mode
    assert not list(Path().rglob(".*"))


def test_the_current_folder_as_destination(strip, monkeypatch):
    os.mkdir("here")
    monkeypatch.chdir("here")
    strip("../model", ".")
    assert foreign_ops(".") == []


@pytest.mark.parametrize("source", ["model", "model/saved_model.pb"])
def test_links_in_the_source_become_files(strip, model, source):
    """Caches of downloaded models are laid out so."""
    for name in ("saved_model.pb", "variables"):
        (model / name).rename(f"blob of {name}")
        (model / name).symlink_to(f"../blob of {name}")
    strip(source, "copy")
    assert foreign_ops(model) == ["HorovodAllreduce"]
    assert not any(path.is_symlink() for path in Path("copy").rglob("*"))
    assert snapshot("copy/variables") == snapshot("blob of variables")


def test_other_files_are_copied_and_a_missing_fingerprint_stays_so(strip, model):
    (model / "fingerprint.pb").unlink()
    (model / "assets.extra" / "empty").mkdir(parents=True)
    (model / "assets.extra" / "notes").write_text("kept")
    strip(model, "copy")
    assert snapshot("copy").keys() == snapshot(model).keys()


def test_a_portable_model_is_copied_as_it_is(strip):
    strip("model", "once")
    assert strip("once", "twice").out == "wrote twice, with no collective ops replaced\n"
    assert snapshot("twice") == snapshot("once")
    assert strip("--check", "once").out == "once holds no collective ops\n"


@pytest.mark.parametrize("rest", [[], ["copy"]])
def test_check_only_lists(strip, rest):
    before = snapshot(".")
    first, *listed = strip("--check", "model", *rest, status=1).out.splitlines()
    assert first == "model holds 2 collective ops"
    assert [line.split()[0] for line in listed] == ["HorovodAllreduce"] * 2
    assert snapshot(".") == before


@pytest.mark.parametrize(
    "destination", ["model", "model/", "link", "link/a/b", "model/copy", "model/empty", "far/copy"]
)
def test_the_source_is_never_the_destination(refused, model, destination):
    os.symlink("model", "link")
    os.mkdir("far")
    (model / "assets.extra").symlink_to("../far")
    (model / "empty").mkdir()
    assert "is the source or lies in it" in refused("model", destination)


@pytest.mark.parametrize(
    ("destination", "message"),
    [
        (".", "exists and is not empty"),
        ("file", "file exists and is not a folder"),
        ("file/copy", "file exists and is not a folder"),
        ("", "a path is empty"),
        ("gs://bucket/copy", "not a local path"),
    ],
)
def test_an_unusable_destination(refused, destination, message):
    Path("file").write_text("precious")
    assert message in refused("model", destination)


@pytest.mark.parametrize(
    ("file", "content", "source", "message"),
    [
        ("a/b", b"", "absent", "absent does not exist"),
        ("a/b", b"", "a", "a is not a SavedModel: it has no saved_model.pb"),
        ("a/b", b"", "a/b", "a/b is not a SavedModel, which is a folder"),
        ("a/7/saved_model.pb", b"", "a", "did you mean a/7?"),
        ("a/b.keras", b"", "a/b.keras", "a Keras file holds no graph"),
        ("a/saved_model.cpb", b"", "a", "chunked format"),
        ("a/saved_model.pb", b"", "a", "it holds no graph"),
        ("a/saved_model.pb", b"\xff\xff\xff", "a", "saved_model.pb is damaged"),
        ("a/saved_model.pbtxt", b"meta_graphs {", "a", "saved_model.pbtxt is damaged"),
        ("a/saved_model.pbtxt", b"\xff", "a", "saved_model.pbtxt is damaged"),
    ],
)
def test_a_source_that_is_no_saved_model(refused, file, content, source, message):
    Path(file).parent.mkdir(parents=True)
    Path(file).write_bytes(content)
    assert message in refused(source, "copy")
    assert message in refused("--check", source)


@pytest.mark.parametrize(("target", "message"), [("gone", "broken link"), (".", "contains it")])
def test_a_link_that_cannot_be_copied(refused, model, target, message):
    (model / "odd").symlink_to(target)
    assert message in refused("model", "copy")


@pytest.mark.parametrize("destination", ["new/copy", "empty"])
def test_a_failure_half_way_leaves_nothing(strip, destination):
    os.mkdir("empty")
    before, limits = snapshot("."), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        error = strip("model", destination, status=2).err
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "File too large" in error
    assert snapshot(".") == before


def test_a_missing_destination_is_explained(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["strip", "model"])
    assert "give DST, or --check" in capsys.readouterr().err


def test_without_tensorflow_it_says_what_to_install():
    hide = "import sys; sys.modules['tensorflow'] = None"
    program = f"{hide}; from hvdlib._cli import main; sys.exit(main())"
    command = [sys.executable, "-c", program, "strip", "model", "copy"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert done.returncode == 2
    assert done.stderr.startswith("hvdlib strip: it needs TensorFlow (pip install tensorflow)")
