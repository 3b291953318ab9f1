"""The recording of calls, and the choice of a case's timed inputs."""

import pickle
import sys
from importlib import import_module

import pytest

from ratchet.sandbox.inside.speedup import recorder
from ratchet.sandbox.inside.speedup.workload import Workload

MODULE_NAME = "recorded_module"
MODULE = """
import functools

class Scaler:
    def __call__(self, number):
        return self.scale_number(number)

    def scale_number(self, number):
        return 2 * number

scaler = Scaler()

@functools.cache
def double_number(number):
    return 2 * number
"""


@pytest.mark.parametrize(
    ("name", "expression"),
    [
        ("scaler.scale_number", "scaler.scale_number(3)"),
        ("scaler", "scaler(3) + scaler.scale_number(0)"),
        ("double_number", "double_number(3) + double_number.cache_info().hits"),
    ],
)
def test_record_calls_keeps_behaviour_of_callable_object(tmp_path, monkeypatch, name, expression):
    (tmp_path / f"{MODULE_NAME}.py").write_text(MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path])
    recorder.record_calls(str(tmp_path), f"{MODULE_NAME}:{name}")
    module = import_module(MODULE_NAME)
    del sys.modules[MODULE_NAME]
    assert eval(expression, vars(module)) == 6
    [calls_file] = tmp_path.glob("*.calls")
    assert pickle.loads(pickle.loads(calls_file.read_bytes())) == ((3,), {})


@pytest.mark.parametrize(
    ("timed_inputs", "expected"),
    [([b"1", b"3", b"3"], ([b"1", b"2"], [b"3"])), ([b"1", b"1"], ([b"2"], [b"1"]))],
)
def test_workload_times_at_least_one_input_and_none_that_process_has_seen(timed_inputs, expected):
    workload = Workload([b"1", b"2"], timed_inputs, [], 1.0)
    assert (workload.warm_up_inputs, workload.timed_inputs) == expected
