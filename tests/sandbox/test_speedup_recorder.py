"""The recorder patches its target in a new process, on this file's own module."""

import io
import pickle
import subprocess
import sys

import pytest

from tests.support.experiments import write_files

MODULE = """
def count_down(n):
    return n and count_down(n - 1)

class Shape:
    @classmethod
    def create(cls, side):
        return cls()
"""
LOAD_BY_PATH = """
import importlib.util
spec = importlib.util.spec_from_file_location("shapes", "shapes.py")
shapes = importlib.util.module_from_spec(spec)
spec.loader.exec_module(shapes)
"""


@pytest.mark.parametrize(
    ("name", "loading"),
    [("count_down", "import shapes"), ("count_down", LOAD_BY_PATH), ("Shape.create", "import shapes")],
)
def test_recorder_saves_only_outermost_call_however_module_is_loaded(tmp_path, name, loading):
    write_files(tmp_path, {"shapes.py": MODULE})
    install = (
        f"from ratchet.sandbox.inside.speedup import recorder; recorder.record_calls('.', 'shapes:{name}')"
    )
    subprocess.run(
        [sys.executable, "-c", f"{install}\n{loading}\nshapes.{name}(3)"], cwd=tmp_path, check=True
    )
    [file] = tmp_path.glob("*.calls")
    stream = io.BytesIO(file.read_bytes())
    assert pickle.loads(pickle.load(stream)) == ((3,), {})
    assert not stream.read()
