"""Applies the `docker` marker by path, disconnects every test without it from Docker, and tunes the interpreter."""

import gc
import os
import sys
import tempfile
import threading
from pathlib import Path

import pytest

from ratchet.sandbox import engine

# The Makefile installs no bytecode. If it is never cached, every process spends seconds compiling litellm again.
sys.dont_write_bytecode = False
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
gc.set_threshold(50_000)  # each full collection visits the million objects of the imported libraries

# Elsewhere, a single test can have `@pytest.mark.docker`.
DOCKER_PATHS = [
    Path(__file__).parent / name
    for name in (
        "acceptance",
        "cluster",
        "integrity",
        "sandbox/test_doctor.py",
        "sandbox/test_engine.py",
        "sandbox/test_image.py",
        "sandbox/test_seccomp.py",
    )
]


def pytest_ignore_collect(collection_path, config):
    """Do not import modules whose tests `make test-fast` would all deselect."""
    return (config.option.markexpr == "not docker and not long" and collection_path in DOCKER_PATHS) or None


def pytest_itemcollected(item):
    if any(map(item.path.is_relative_to, DOCKER_PATHS)):
        item.add_marker("docker")


def pytest_collection_finish():
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """A hook instead of a fixture, so that it also covers module-scoped fixtures."""
    if item.get_closest_marker("docker"):
        return (yield)
    with pytest.MonkeyPatch.context() as monkeypatch, tempfile.TemporaryDirectory() as empty_directory:
        # The connection error quotes this path.
        monkeypatch.setenv("DOCKER_HOST", f"unix://{empty_directory}/test-needs-pytest.mark.docker")
        monkeypatch.setattr(engine, "_thread", threading.local())  # hides an earlier test's client
        return (yield)
