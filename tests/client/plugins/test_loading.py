import functools
import itertools
import os
import py_compile
import sys

import pytest

from casi import CasiError
from casi.plugins.loading import load
from harness.programs import output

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


RANKERS = {
    "absolute": "from project.weights import W",
    "relative": "from .weights import W",
    "through another module": "from project.nested.deep import W",
    "inside a function": "def later():\n    from project import weights",
    "by name": "import importlib; importlib.import_module('project.weights')",
    "from elsewhere on the path": "import shared_weights",
}
LOADS = {
    "module": "load('project.rank:Ranker', {})",
    "file": "load('project/rank.py:Ranker', {})",
    "class": "load(__import__('project.rank').rank.Ranker, {})",
    "instance": "load(__import__('project.rank').rank.Ranker(), {})",
}


@pytest.mark.parametrize(
    ("form", "route"),  # a file is run as a script, which has no package
    sorted(set(itertools.product(LOADS, RANKERS)) - {("file", "relative")}),
)
def test_an_edit_to_what_it_imports_changes_the_identity(tmp_path, monkeypatch, form, route):
    files = {
        "work/project/__init__.py": "",
        "work/project/unused.py": "",
        "work/project/weights.py": "W = 1",
        "work/project/nested/deep.py": "from ..weights import W",
        "work/project/rank.py": f"{RANKERS[route]}\nclass Ranker: version = '1'; evaluate = len",
        "other/shared_weights.py": "W = 1",
    }
    for name, source in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(source)
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.syspath_prepend(tmp_path / "work")
    monkeypatch.syspath_prepend(tmp_path / "other")

    def revision():
        before = set(sys.modules)
        try:
            return eval(LOADS[form]).declaration.revision
        finally:
            for name in sys.modules.keys() - before:
                del sys.modules[name]

    first = revision()
    (tmp_path / "work/project/unused.py").write_text("W = 25")
    assert revision() == first
    for name in ("work/project/weights.py", "other/shared_weights.py"):
        (tmp_path / name).write_text("W = 25")
    assert revision() != first


def test_an_installed_plugin_is_known_by_its_whole_package_and_by_no_other(tmp_path, monkeypatch):
    installed = tmp_path / "site-packages"
    files = {
        "ranking/__init__.py": "import framework\nclass Ranker(framework.Base): version = '1'",
        "ranking/later.py": "W = 1",
        "framework/__init__.py": "class Base: evaluate = len",
        "framework/vast.py": "W = 1",
    }
    for name, source in files.items():
        (installed / name).parent.mkdir(parents=True, exist_ok=True)
        (installed / name).write_text(source)
    monkeypatch.syspath_prepend(installed)
    revisions = [load("ranking:Ranker", {}).declaration.revision]
    for name in ("framework/vast.py", "ranking/later.py"):
        (installed / name).write_text("W = 25")
        revisions.append(load("ranking:Ranker", {}).declaration.revision)
    del sys.modules["ranking"], sys.modules["framework"]
    assert revisions[0] == revisions[1] != revisions[2]


class Endpoint:
    version = "1"
    secret_settings = ("login",)

    def __init__(self, **settings):
        self.settings = settings
        if settings.get("refuse"):
            raise PermissionError(settings)

    def evaluate(self, pools):
        raise PermissionError(self.settings)


def endpoint_settings(secret):
    return {
        "api_key": secret,
        "headers": {"Authorization": f"Bearer {secret}"},
        "urls": [f"https://me:{secret}@127.0.0.1/rerank"],
        "eos_token": "</s>",
    }


def test_rotating_a_secret_keeps_the_identity():
    def revision(secret, **changes):
        settings = endpoint_settings(secret) | {"login": secret} | changes
        return load(Endpoint, settings).declaration.revision

    assert revision("old-key") == revision("new-key")
    assert revision("old-key") != revision("old-key", eos_token="<end>")
    assert revision("old-key") != revision("old-key", urls=["https://me:old-key@127.0.0.1/v2"])


def test_an_error_does_not_repeat_a_secret():
    with pytest.raises(CasiError, match="</s>") as refusal:
        load(Endpoint, endpoint_settings("hunter2") | {"refuse": True, "login": ["hunter2"]})
    plugin = load(Endpoint, {"login": "hunter2"})
    with pytest.raises(PermissionError) as failure:
        plugin.call([])
    assert "hunter2" not in str(refusal.value) + plugin.explain(failure.value) + repr(plugin)


class Callable:
    def __call__(self, *batch):
        return ["called"]


@pytest.mark.parametrize(
    "function",
    [lambda pools: ["called"], functools.partial(lambda pools, x: [x], x="called"), Callable()],
)
def test_a_function_of_a_batch_is_a_plugin_with_no_version(function):
    evaluator, scorer = load(function, {}), load(function, {}, "scorer")
    assert evaluator.call([]) == scorer.call([]) == ["called"]
    assert (evaluator.method_name, evaluator.declaration.unversioned) == ("evaluate", True)
    assert scorer.declaration.provides_rank_score == scorer.declaration.provides_value is True


def test_a_named_plugin_needs_a_version(fresh, tmp_path):
    (tmp_path / "my_auction.py").write_text(SOURCE.replace('version = "1"', ""))
    with pytest.raises(CasiError, match="`version` must be a string"):
        fresh("my_auction:Auction")


def test_the_revision_is_the_one_that_earlier_releases_gave(fresh):
    """Or an upgrade of the server would look to running jobs like a change of evaluator."""
    program = (
        "from casi.plugins.loading import load\n"
        "print(load('my_auction.py:Auction', {'reserve': 2}).declaration.revision)"
    )
    assert output(sys.executable, "-c", program).strip() == (
        "92c14a94fbdb7f83542f4026ae0cd4f99bed9f0eb90ce5bd807f7299f900bfa0"
    )
