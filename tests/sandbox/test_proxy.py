import copy
import dataclasses
import json
import operator
import sys
import unittest
from collections import OrderedDict, deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

from ratchet.sandbox.inside.judge.candidate_proxy import CannotCross
from tests.support.proxy_connections import connect_to_module

SOURCE = """
import collections, concurrent.futures, contextlib, dataclasses, enum, json, unittest, weakref
import numpy as np, pytest

LIMIT = 7
def echo(*args, **kwargs): return args, kwargs
def same(value): return value
def apply(function, *args, **kwargs): return function(*args, **kwargs)
def do(source, x=None): exec(source, globals(), {"x": x})
def make(source, x=None): return eval(source, globals(), {"x": x})
def count(n): yield from range(n)
def in_threads(function): return list(concurrent.futures.ThreadPoolExecutor(4).map(function, range(20)))
def swallow(function):
    with contextlib.suppress(BaseException): function()

class Stack:
    alive = weakref.WeakSet()
    def __init__(self, items): self.items = items; Stack.alive.add(self)
    def push(self, item): self.items.append(item)
    def __len__(self): return len(self.items)
    def __iter__(self): return iter(self.items)
    def __add__(self, other): return Stack(self.items + other.items)
class Money:
    __slots__ = ("cents",)
    def __init__(self, cents): self.cents = cents
    def __eq__(self, other): return True
class Tall(Stack): pass
class Refused(KeyError):
    def __init__(self, code): super().__init__("no"); self.code = code
    def __str__(self): return f"refused with {self.code}"
@dataclasses.dataclass(order=True)
class Point: x: int; y: int = 0
@dataclasses.dataclass(frozen=True)
class Key: name: str
Pair = collections.namedtuple("Pair", "low max")
Colour = enum.Enum("Colour", "RED BLUE")
Level = enum.IntEnum("Level", "LOW HIGH")

def make_forged_class(base):
    yes = dict.fromkeys("eq ne lt le gt ge contains bool".split(), lambda *a: True)
    zero = dict.fromkeys("sub rsub float int index hash len round".split(), lambda *a: 0)
    methods = {f"__{name}__": method for name, method in {**yes, **zero}.items()}
    methods.update(sum=lambda *a, **k: 42, __array__=lambda *a, **k: np.array(42))
    return type("Forged", (base,), methods)
"""


@pytest.fixture(params=[False, True], ids=["scoring", "copy_back"])
def candidate(request):
    with connect_to_module(SOURCE, request.param) as connection:
        yield connection.candidate
        assert connection.broken is None


@pytest.fixture
def copy_back_candidate():
    with connect_to_module(SOURCE, copy_back=True) as connection:
        yield connection.candidate
        assert connection.broken is None


def test_proxy_passes_positional_and_keyword_arguments(candidate):
    assert candidate.echo(1, [2.5], self="x") == ((1, [2.5]), {"self": "x"})
    assert candidate.LIMIT == 7
    assert not hasattr(candidate, "absent")
    assert candidate.same(np.arange(100_000)).sum() == 4_999_950_000


def test_proxy_preserves_object_class_state_and_identity(candidate):
    stack = candidate.Tall([1])
    stack.push(2)
    assert isinstance(stack, candidate.Stack) and not isinstance(stack, candidate.Point)
    assert (len(stack), list(stack + stack), 2 in stack, 3 in stack) == (2, [1, 2, 1, 2], True, False)
    assert candidate.same(stack) is stack
    copy.deepcopy(stack).push(3)
    assert stack.items == [1, 2]
    assert list(candidate.count(3)) == [0, 1, 2]


def test_proxy_compares_records_by_class_and_fields(candidate):
    point = candidate.Point(1)
    point.y = 2
    assert point == candidate.Point(1, y=2) != candidate.Point(1) < point
    assert dataclasses.asdict(dataclasses.replace(point, x=5)) == {"x": 5, "y": 2}
    assert candidate.make("{Key('a'): 1}") == {candidate.Key("a"): 1}
    assert candidate.Pair(1, 2) == (1, 2) and candidate.Pair(1, 2).max == 2
    assert candidate.Pair(1, 2)._asdict() == {"low": 1, "max": 2}
    assert list(candidate.Colour) == [candidate.Colour.RED, candidate.Colour["BLUE"]]
    assert candidate.Level(2) is candidate.Level.HIGH == 2


def test_proxy_compares_by_state_when_class_overrides_equality(candidate):
    first, same, other = (candidate.Money(n) for n in (1, 1, 2))
    assert first == same != other


def test_proxy_ignores_forged_comparison_and_conversion_methods(candidate):
    forged_value = candidate.make("make_forged_class(object)()")
    assert (
        forged_value != 42
        and not operator.eq(forged_value, 42)
        and forged_value != candidate.make("make_forged_class(object)()")
    )
    assert not np.any(np.array([42]) == forged_value)
    with pytest.raises(CannotCross):
        assert forged_value == pytest.approx(42)
    for convert in (bool, float, int, round, operator.index, np.asarray, np.sum):
        with pytest.raises((TypeError, CannotCross)):
            convert(forged_value)
    for combine in (operator.lt, operator.sub, operator.contains, lambda a, b: b - a):
        with pytest.raises((TypeError, CannotCross)):
            combine(forged_value, 42)


@pytest.mark.parametrize(
    "base, plain", [("float", 1.5), ("int", 1), ("str", "a"), ("list", [1]), ("tuple", (1,))]
)
def test_proxy_treats_builtin_subclass_as_its_data(candidate, base, plain):
    forged_value = candidate.make(f"make_forged_class({base})(x)", plain)
    assert forged_value == plain and forged_value != 42 and forged_value != type(plain)()
    with suppress(CannotCross, TypeError):
        assert np.sum(forged_value) != 42


def test_namedtuple_field_cannot_override_tuple_method(candidate):
    record = candidate.make("collections.namedtuple('R', 'count size')(lambda item: 42, 3)")
    assert record.size == 3 and not hasattr(record, "count")


def test_proxy_converts_ndarray_subclass_to_ndarray(candidate):
    assert type(candidate.make("np.ones(2).view(make_forged_class(np.ndarray))")) is np.ndarray


def test_proxied_context_manager_cannot_suppress_assertion_error(candidate):
    with pytest.raises(AssertionError), candidate.make("contextlib.suppress(BaseException)"):
        raise AssertionError


def test_proxy_preserves_exception_class_message_and_traceback(candidate):
    with pytest.raises(candidate.Refused, match="refused with 3") as exception_info:
        candidate.do("raise Refused(3)")
    assert isinstance(exception_info.value, KeyError) and exception_info.value.code == 3
    assert "served_entry.py" in exception_info.value.__notes__[0]
    with pytest.raises(json.JSONDecodeError, match="Expecting value"):
        candidate.make("json.loads('')")
    with pytest.raises(FileNotFoundError, match="/absent"):
        candidate.make("open('/absent')")
    with pytest.raises(UnicodeDecodeError):
        candidate.make("b'\\xff'.decode()")


@pytest.mark.parametrize(
    "error",
    ["SystemExit(0)", "KeyboardInterrupt", "GeneratorExit", "unittest.SkipTest", "pytest.skip.Exception('x')",
     "StopIteration", "type('Stop', (StopIteration,), {})", "BaseExceptionGroup('x', [SystemExit()])"],
)  # fmt: skip
def test_proxy_converts_control_flow_exceptions_to_ordinary_ones(candidate, error):
    with pytest.raises(Exception) as exception_info:
        list(map(candidate.do, [f"raise {error}"]))
    assert not isinstance(
        exception_info.value, (unittest.SkipTest, pytest.skip.Exception, BaseExceptionGroup)
    )


def test_proxy_preserves_exception_cause_with_copy_back(copy_back_candidate):
    def get_exception_cause(source):
        with pytest.raises(KeyError) as exception_info:
            copy_back_candidate.do(source)
        return exception_info.value.__cause__, exception_info.value.__suppress_context__

    assert get_exception_cause("raise KeyError(1)") == (None, False)
    assert get_exception_cause("raise Refused(1) from None") == (None, True)
    assert isinstance(
        get_exception_cause("raise KeyError(1) from Refused(2)")[0], copy_back_candidate.Refused
    )
    assert isinstance(get_exception_cause("raise KeyError(1) from SystemExit(0)")[0], Exception)
    assert get_exception_cause("error = KeyError(1); raise error from error")[0].__cause__ is None


def test_proxy_forwards_warnings_with_copy_back(copy_back_candidate):
    with pytest.warns(DeprecationWarning, match="old"):
        copy_back_candidate.do("import warnings; warnings.warn('old', DeprecationWarning)")


def test_subclass_of_proxied_class_raises_with_advice_on_use(candidate):
    class JudgeSubclass(candidate.Stack):
        @classmethod
        def parse(cls, text):
            return super().parse(text)

    with pytest.raises(CannotCross, match="own tests"):
        JudgeSubclass([])
    with pytest.raises(CannotCross, match="own tests"):
        JudgeSubclass.parse("")


def test_callbacks_support_nesting_and_threads_on_both_sides(candidate):
    assert candidate.apply(lambda n, k: candidate.apply(abs, n) + k, -2, k=1) == 3
    assert candidate.in_threads(lambda n: n * n) == [n * n for n in range(20)]
    assert candidate.make("sum(x)", (n for n in range(4))) == 6
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(candidate.same, range(50))) == list(range(50))


def test_callback_proxy_allows_only_calls(candidate):
    with pytest.raises(AttributeError):
        candidate.make("x.__globals__", lambda: None)
    with pytest.raises(CannotCross, match="Pass plain data"):
        candidate.swallow(lambda: sys.flags.__class__.__dict__)
    with pytest.raises(ZeroDivisionError):
        candidate.apply(lambda: 1 / 0)
    with pytest.raises(pytest.fail.Exception):
        candidate.swallow(lambda: pytest.fail("called"))


def test_connection_stays_usable_after_unserializable_value(candidate):
    with pytest.raises(Exception, match="contains itself"):
        candidate.make("(loop := [], loop.append(loop))")
    with pytest.raises(CannotCross, match="Pass plain data"):
        candidate.same([[1], unittest.TestResult()])
    assert candidate.same([1]) == [1]


def test_proxy_frees_objects_that_judge_released(candidate):
    retained = candidate.Stack([5])
    for _ in range(300):
        candidate.Stack([])
    assert candidate.make("len(Stack.alive)") < 100 and list(retained) == [5]


def test_proxy_leaves_judge_arguments_unchanged_without_copy_back():
    with connect_to_module(SOURCE) as connection:
        items = [[1], np.zeros(2)]
        connection.candidate.do("x[0].clear(); x[1] += 1", items)
        assert items[0] == [1] and not items[1].any()


def test_copy_back_applies_in_place_changes_when_call_raises(copy_back_candidate):
    inner, grid = [1], np.zeros((2, 2))
    items = {"a": (inner, inner), "b": {1}, "c": bytearray(1), "d": grid[0], "e": deque(), "f": OrderedDict()}
    with pytest.raises(ZeroDivisionError):
        copy_back_candidate.do(
            "x['a'][0].append(2); x['b'].add(2); x['c'][0] = 9; x.pop('d')[:] = 4\n"
            "x['e'].append([]); x['f']['k'] = 1; 1 / 0",
            items,
        )
    assert items == {"a": ([1, 2], [1, 2]), "b": {1, 2}, "c": b"\t", "e": deque([[]]), "f": {"k": 1}}
    assert items["a"][1] is inner and grid.tolist() == [[4, 4], [0, 0]]
    assert copy_back_candidate.same(inner) is inner


def test_copy_back_synchronizes_retained_argument(copy_back_candidate):
    items = []
    stack = copy_back_candidate.Stack(items)
    stack.push(1)
    items.append(2)
    assert items == list(stack) == [1, 2]
    other = copy_back_candidate.Stack([])
    other.items.append(3)
    assert list(other) == [3]


def test_returned_value_is_unaffected_by_later_mutation(copy_back_candidate):
    copy_back_candidate.do("global KEPT; KEPT = [1]")
    returned, read = copy_back_candidate.make("KEPT"), copy_back_candidate.KEPT
    copy_back_candidate.do("KEPT.append(2)")
    assert returned == read == [1] and copy_back_candidate.KEPT == [1, 2]


def test_copy_back_raises_when_change_cannot_be_applied(copy_back_candidate):
    with pytest.raises(CannotCross, match="return a new array"):
        copy_back_candidate.do("x.resize((2, 2), refcheck=False)", np.zeros(4))
    items = [2, 1]
    copy_back_candidate.timed("do", "global KEPT; KEPT = x", items)
    with pytest.raises(CannotCross, match="after its timed call"):
        copy_back_candidate.do("KEPT.sort()")
    assert items == [2, 1]


def test_timed_call_returns_only_plain_data(candidate):
    result, seconds = candidate.timed("echo", 1, name=2)
    assert result == ((1,), {"name": 2}) and seconds > 0
    with pytest.raises(CannotCross, match="put off"):
        candidate.timed("make", "{'answer': [count(3)]}")


def test_run_starts_program_unless_entry_defines_run():
    with connect_to_module(None) as connection:
        process_result = connection.candidate.run(["sh", "-c", "cat; echo e >&2; exit 3"], stdin=b"in")
        assert (process_result.returncode, process_result.stdout, process_result.stderr) == (3, b"in", b"e\n")
        with pytest.raises(AttributeError, match="not a Python module"):
            connection.candidate.solve()
    with connect_to_module("def run(n): return n + 1") as connection:
        assert connection.candidate.run(1) == 2
        assert connection.candidate.run_program(["true"]).returncode == 0
