"""Objects that differ have different hashes, and the same object has one in every process."""

import os
import subprocess
import sys
import threading
import warnings
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fal_flower.support.hashing import UnreadableError, object_hash
from tests.helpers import ROOT

PRELUDE = """
import array, collections, dataclasses, datetime, decimal, enum, functools, io, logging, operator
import pathlib, random, re, threading, types, typing, weakref
import numpy as np, pandas as pd, pydantic, torch
from random import random as draw
from numpy.random import rand
from torch import nn
import fal_flower
torch.manual_seed(0)
a, b = [1], [2]
"""

# Each defines `x`, or is an expression, and must notice whether N is 1 or 2.
CASES = [
    "[(1, 23), (31, 2)][N - 1]",
    "[[[1], 2], [[1, 2]]][N - 1]",
    "[[1, 2], (1, 2)][N - 1]",
    "[1, True][N - 1]",
    "[{1}, frozenset({1})][N - 1]",
    "10**5000 + N",
    "[a, b, [a, b][N - 1]]",
    "[a, [a, [1]][N - 1]]",
    "{'ant', 'bee', 'cat', frozenset({'dog', 'eel', N})}",
    "dataclasses.make_dataclass('S', ['width'], slots=True)(N)",
    "dataclasses.make_dataclass('S', [('width', int, N)])",
    "collections.namedtuple('S', 'width', defaults=[N])",
    "collections.defaultdict([int, list][N - 1])",
    "collections.deque([N])",
    "collections.OrderedDict(a=N).values()",
    "types.SimpleNamespace(a=N)",
    "bytearray([N])",
    "memoryview(bytes([N]))",
    "array.array('i', [N])",
    "io.BytesIO(bytes([N]))",
    "iter([N])",
    "range(N)",
    "decimal.Decimal(N)",
    "datetime.date(2020, 1, N)",
    "pathlib.Path(str(N))",
    "re.compile(str(N))",
    "operator.itemgetter(N)",
    "{'a': N}.get",
    "functools.partial(max, N)",
    "functools.cache(lambda: N)",
    "weakref.ref(kept := nn.Dropout(N / 4))",
    "random.Random(N)",
    "np.random.default_rng(N)",
    "torch.Generator().manual_seed(N)",
    "lambda: [draw, rand, torch.relu, np.add, print, N]",
    "logging.getLogger(str(N)), threading.Lock()",
    "np.float32(N)",
    "np.array([N], 'datetime64[D]')",
    "np.array([[1, 'a']], object).reshape(N, -1)",
    "np.ma.array([1, 2], mask=[False, N == 1])",
    "torch.zeros(0, N), torch.zeros(2, 2)[:1, 0]",
    "torch.zeros(N, device='meta')",
    "torch.tensor([N * 1j]).conj()",
    "pd.Series([N])",
    "pd.Series([1], index=[N])",
    "pd.Series([1], name=N)",
    "pd.Series([2**60 + N, None], dtype='Int64')",
    "pd.Series(['a'], dtype=pd.CategoricalDtype(['a', str(N)]))",
    "pd.Series([[1, '1'][N - 1], 'a'])",
    "pd.Index([str(N)])",
    "pd.MultiIndex.from_tuples([(1, N)])",
    "pd.date_range('2020', periods=N, tz='UTC')",
    "pd.DataFrame({'a': [1]}, index=[N])",
    "pd.DataFrame({'a': [[N]]})",
    "fal_flower.PGD(N / 10)",
    "nn.LSTM(2, 2, dropout=N / 4, num_layers=2)",
    "nn.LazyLinear(N)",
    "nn.Sequential(torch.compile(nn.Dropout(N / 4), backend='eager'))",
    "torch.compile(lambda: N, backend='eager')",
    "import numba\nx = numba.njit(lambda: N)",
    "[torch.ops.aten.relu, torch.ops.aten.tanh][N - 1]",
    "from sys import stderr\nx = lambda: print(N, file=stderr)",
    "nn.utils.parametrizations.weight_norm(nn.Linear(2, 2), dim=N - 1)",
    "torch.jit.script(nn.Sequential(nn.LeakyReLU(N / 4)))",
    "torch.jit.trace(lambda x: x * torch.tensor([N, 3]), torch.ones(2))",
    "torch.fx.symbolic_trace(nn.Sequential(nn.LeakyReLU(N / 4)))",
    "x = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))\n"
    "x[1].weight = [x[0].weight, nn.Parameter(x[0].weight.clone())][N - 1]",
    "[lambda a, b: a, lambda b, a: b][N - 1]",
    "def x(): return x.width\nx.width = N",
    "K = N\ndef x():\n class Net: width = K",
    "def f(n):\n def g(): return late, n\n return g\n late = 0\nx = f(N)",
    "class S:\n __slots__ = ('__width',)\n def __init__(s, n): s.__width = n\nx = S(N)",
    "class S(dict): pass\nx = S()\nx.width = N",
    "class S(int): pass\nx = S()\nx.width = N",
    "class S:\n def __getstate__(s): return {}\nx = S()\nx.width = N",
    "class S: pass\nx = S()\nx.width, x.all = N, {x}",
    "class S(enum.Enum): A = 1; B = 2\nx = S(N)",
    "class S(pydantic.BaseModel): width: int = N\nx = S",
    "class S(pydantic.BaseModel): width: int\nx = S(width=N)",
    "@dataclasses.dataclass\nclass x: width: typing.Optional[int] = N",
    "class x:\n @functools.cached_property\n def width(s): return N",
    "@torch.no_grad()\ndef x(): return N",
    "x = types.ModuleType('made')\nx.width = N",
]


def made(case, number=1, module="__main__"):
    source = case if "\n" in case else f"x = {case}"
    space = {"__name__": module, "N": number}
    with warnings.catch_warnings(action="ignore"):
        exec(PRELUDE + source, space)
    return space


def hashed(*arguments):
    space = made(*arguments)
    return object_hash(space["x"])


@pytest.mark.parametrize("case", CASES)
def test_a_change_is_noticed(case):
    assert hashed(case, 1) == hashed(case, 1) != hashed(case, 2)


def test_another_process_finds_the_same_hashes():
    code = f"from {__name__} import *; print(*map(hashed, CASES))"
    environment = os.environ | {"PYTHONHASHSEED": "1", "PYTHONPATH": str(ROOT)}
    found = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert dict(zip(CASES, found.split(), strict=True)) == {case: hashed(case) for case in CASES}


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(0, 12) | st.text("1, '", max_size=2),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.booleans(), inner),
    max_leaves=4,
).map(repr)


@given(st.sets(VALUES, min_size=10, max_size=20))
def test_different_values_never_share_a_hash(texts):
    assert len({object_hash(eval(text)) for text in texts}) == len(texts)


def test_code_from_outside_any_module_is_read():
    assert hashed("lambda: N", 1, "nowhere") != hashed("lambda: N", 2, "nowhere")


def test_a_module_of_ones_own_counts_wherever_it_is_imported(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    inside, found = "def x():\n from hashed_settings import WIDTH", set()
    for width in (1, 2):
        Path("hashed_settings.py").write_text(f"WIDTH = {width}")
        found.add(hashed(inside))
    assert len(found) == 2
    assigned = "import hashed_settings as s\ns.WIDTH = N\ndef x(): return s.WIDTH"
    assert hashed(assigned, 1) != hashed(assigned, 2)


def test_using_an_optimizer_leaves_its_hash():
    space = made("class x(torch.optim.SGD):\n def step(s): pass")
    before = object_hash(space["x"])
    space["x"](space["nn"].Linear(1, 1).parameters())
    assert object_hash(space["x"]) == before


@pytest.mark.parametrize("hidden", [(n for n in [1]), threading.local(), sys.__stdin__])
def test_hidden_contents_have_no_hash(hidden):
    with pytest.raises(UnreadableError, match=type(hidden).__name__):
        object_hash({frozenset([lambda: hidden])})
