import os
import py_compile
import sys

import pytest

from casi import CasiError
from casi.evaluators.loading import load

SOURCE = """
import rates

class Auction:
    version = "1"

    def __init__(self, reserve=1):
        self.reserve = reserve

    def evaluate(self, pools):
        return [self.reserve * rates.RATE + 0 for _ in pools]

def dearer():
    return Auction(5)

async def later():
    return Auction(6)

built = Auction(7)
"""


@pytest.fixture
def fresh(tmp_path, monkeypatch):
    """Loads as a new worker would, from a folder with a plug-in and a module that it imports."""
    (tmp_path / "my_auction.py").write_text(SOURCE)
    (tmp_path / "rates.py").write_text("RATE = 1")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)

    def fresh(spec, settings=None, kind="evaluator"):
        try:
            return load(spec, settings or {}, kind)
        finally:
            for name in ("my_auction", "rates", "_plugin_json"):
                sys.modules.pop(name, None)

    return fresh


@pytest.mark.parametrize("place", ["my_auction", "my_auction.py"])
def test_classes_functions_and_instances_each_have_their_own_identity(fresh, place):
    plugins = [fresh(f"{place}:{name}") for name in ("Auction", "dearer", "later", "built")]
    plugins.append(fresh(f"{place}:Auction", {"reserve": 2}))
    assert [plugin.call(["pool"]) for plugin in plugins] == [[1], [5], [6], [7], [2]]
    assert len({plugin.declaration.revision for plugin in plugins}) == 5


def test_the_route_and_the_folder_are_not_part_of_the_identity(fresh, tmp_path):
    installed = tmp_path / "ads-1.0.dist-info"
    installed.mkdir()
    (installed / "METADATA").write_text("Name: ads\nVersion: 1.0\n")
    (installed / "entry_points.txt").write_text("[casi.evaluators]\nads = my_auction:Auction\n")
    (tmp_path / "copy").mkdir()
    for name in ("my_auction.py", "rates.py"):
        (tmp_path / "copy" / name).write_text((tmp_path / name).read_text())
    specs = ["my_auction:Auction", "ads", "my_auction.py:Auction", "copy/my_auction.py:Auction"]
    assert len({fresh(spec).declaration.revision for spec in specs}) == 1


@pytest.mark.parametrize("spec", ["my_auction:Auction", "my_auction.py:Auction"])
@pytest.mark.parametrize(
    ("name", "old", "new"), [("my_auction.py", "+ 0", "+ 1"), ("rates.py", "1", "2")]
)
def test_an_edit_that_stale_bytecode_would_hide_is_run(fresh, tmp_path, spec, name, old, new):
    before, file = fresh(spec), tmp_path / name
    py_compile.compile(file)
    stat = file.stat()
    file.write_text(file.read_text().replace(old, new))
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    after = fresh(spec)
    assert after.call(["pool"]) == [2]
    assert after.declaration.revision != before.declaration.revision


def test_a_file_may_share_its_name_with_a_library(fresh, tmp_path):
    (tmp_path / "json.py").write_text(SOURCE)
    assert fresh("json.py:Auction").call(["pool"]) == [1]
    assert hasattr(sys.modules["json"], "dumps")


@pytest.mark.parametrize(
    ("spec", "settings", "kind", "message"),
    [
        ("absent.py:Auction", {}, "evaluator", "No such file.*absent.py"),
        ("my_auction:Absent", {}, "evaluator", "no attribute 'Absent'"),
        ("my_auction.py", {}, "evaluator", "expected module:name, file.py:name"),
        ("my_auction:Auction", {"reserv": 1}, "evaluator", "unexpected keyword argument 'reserv'"),
        ("my_auction:built", {"reserve": 1}, "evaluator", "not an instance"),
        ("my_auction:Auction", {}, "scorer", "no `score` method"),
        ("cross-encoder:", {}, "scorer", "cross-encoder:MODEL"),
    ],
)
def test_what_cannot_be_loaded_is_explained(fresh, spec, settings, kind, message):
    with pytest.raises(CasiError, match=f"cannot load {spec}: .*{message}"):
        fresh(spec, settings, kind)


@pytest.mark.parametrize(
    "declared",
    [
        {"version": 1.5},
        {"depth": 0},
        {"depth": 2.5},
        {"max_batch_size": 0},
        {"tolerance": "small"},
        {"uses_query": "no"},
        {"provides": ["rank_scores"]},
        {"provides": []},
    ],
    ids=str,
)
def test_a_bad_declaration_is_named(declared):
    attributes = {"version": "1", "provides": "value", "score": len} | declared
    with pytest.raises(CasiError, match=f"`{next(iter(declared))}` must be"):
        load(type("Scorer", (), attributes), {})
