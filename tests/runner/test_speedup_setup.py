"""The steps of `ratchet speedup` that run on the host."""

import subprocess

import pytest

from ratchet.kernel.errors import UsageError
from ratchet.runner.authoring.init.project_adoption import derive_project_config
from ratchet.runner.commands.speedup.call_split import split_calls
from ratchet.runner.commands.speedup.experiment_setup import SpeedupSetup
from ratchet.runner.commands.speedup.project_copy import list_project_files
from ratchet.runner.commands.speedup.target import Target, find_target
from ratchet.runner.commands.speedup.workload_runner import Recording
from ratchet.runner.common.speedup import estimate_speedup
from ratchet.sandbox.inside.speedup.recorded_calls import RecordedCall, decode_calls, encode_calls
from tests.support.experiments import write_files

PATHS = ["src/pkg/__init__.py", "src/pkg/core.py", "tests/test_core.py", "examples/old/pkg/__init__.py"]
TARGET = Target("src/pkg/core.py", "pkg.core", "Parser.parse")


def make_recording(durations, raising_count=0):
    calls = [RecordedCall(b"%d" % index, seconds, False) for index, seconds in enumerate(durations)]
    calls += [RecordedCall(b"raises %d" % index, 1e-6, True) for index in range(raising_count)]
    return Recording(calls, len(calls), 0, [], "")


@pytest.mark.parametrize(
    "text",
    [
        "pkg.core:Parser.parse",
        "pkg.core.Parser.parse",
        "./src/pkg/core.py::Parser.parse",
        " pkg.core:Parser.parse() ",
    ],
)
def test_find_target_accepts_each_spelling(text):
    assert find_target(text, PATHS) == TARGET


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("pkg.cor:parse", "did you mean pkg.core"),
        ("pkg.core", "does not name a function"),
        ("pkg:a b", "does not name a function"),
        ("tests/test_core.py:test_parse", "is a test file"),
    ],
)
def test_find_target_names_cause_of_bad_target(text, message):
    with pytest.raises(UsageError, match=message):
        find_target(text, PATHS)


def test_split_calls_uses_each_call_once():
    recording = make_recording([0.001 * (1 + index % 7) for index in range(200)], raising_count=9)
    split = split_calls(recording, TARGET, "The tests")
    files = [split.warm_up, *split.public, *split.holdout]
    assert sorted(call for file in files for call in file) == sorted(recording.calls)
    assert (len(split.public), len(split.holdout)) == (7, 39)
    assert decode_calls(encode_calls(split.warm_up)) == split.warm_up


@pytest.mark.parametrize(
    ("recording", "message"),
    [
        (
            make_recording([0.01] * 5, raising_count=30),
            "made 5 distinct usable calls.*Another 30 raise.*--inputs FILE",
        ),
        (
            make_recording([2e-6] * 100),
            "too short to time: a typical one takes 2 microseconds.*--inputs FILE",
        ),
    ],
)
def test_split_calls_says_what_to_supply_for_unusable_calls(recording, message):
    with pytest.raises(UsageError, match=message):
        split_calls(recording, TARGET, "The tests")


@pytest.mark.parametrize("is_repository", [False, True])
def test_list_project_files_omits_secrets_and_environments_and_keeps_generated_modules(
    tmp_path, is_repository
):
    kept = ["pkg/__init__.py", "pkg/_version.py", ".gitignore"]
    omitted = [
        ".env",
        "env/pyvenv.cfg",
        "env/lib/x.py",
        "pkg/__pycache__/a.pyc",
        "build/a.py",
        ".gitattributes",
    ]
    write_files(tmp_path, dict.fromkeys(kept + omitted, "") | {".gitignore": "_version.py\nbuild\n"})
    if is_repository:
        subprocess.run("git init -q && git add pkg/__init__.py", shell=True, cwd=tmp_path, check=True)
    assert list_project_files(tmp_path) == sorted(kept)


def test_derive_project_config_makes_only_imported_packages_evolvable(tmp_path):
    files = {
        "app/__init__.py": "",
        "app/core.py": "import helpers, numpy",
        "helpers.py": "",
        "deploy.py": "import boto3",
    }
    config = derive_project_config(write_files(tmp_path, files), [*files], [], entry="app/core.py")
    assert (config["evolvable"], config["requirements"]) == (["app/**/*.py", "helpers.py"], ["numpy"])


@pytest.mark.parametrize(
    ("name", "message"), [("project/out", "inside the project"), ("used", "is not empty")]
)
def test_setup_refuses_output_directory_and_changes_nothing(tmp_path, name, message):
    write_files(tmp_path, {"project/mod.py": "def f(): pass", "used/notes.txt": "mine"})
    paths_before = sorted(tmp_path.rglob("*"))
    with pytest.raises(UsageError, match=message):
        SpeedupSetup(tmp_path / "project", "mod:f", None, None, (), print).prepare_experiment(tmp_path / name)
    assert sorted(tmp_path.rglob("*")) == paths_before


def test_setup_names_unfinished_experiment_as_cause(tmp_path, monkeypatch):
    write_files(tmp_path, {"project/mod.py": "def f(): pass"})
    setup = SpeedupSetup(tmp_path / "project", "mod:f", None, None, (), print)
    monkeypatch.setattr(setup, "_create_experiment", setup.prepare_experiment)
    with pytest.raises(UsageError, match="has not finished"):
        setup.prepare_experiment(tmp_path / "out")


def test_derive_project_config_uses_declared_distribution_for_namespace_package(tmp_path):
    files = {
        "app.py": "from acme.tools import x",
        "pyproject.toml": "[project]\ndependencies = ['acme.tools>=2']",
    }
    config = derive_project_config(write_files(tmp_path, files), [*files], [], entry="app.py")
    assert config["requirements"] == ["acme.tools>=2"]


def test_speedup_is_geometric_mean_and_reads_as_ratio():
    assert estimate_speedup([4, 0.25]).ratio == pytest.approx(1)
    assert str(estimate_speedup([1.5, 1.56, 1.62])) == "1.56x faster (95%: 1.42 to 1.72)"
    assert str(estimate_speedup([0.5])) == "2.00x slower"
