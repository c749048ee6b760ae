"""The manual says what the code does. Most guides' examples are run with their feature's tests."""

import re
import shlex
import sys
from xml.etree import ElementTree

import click
import pytest
from markdown_it import MarkdownIt
from prometheus_client.metrics import MetricWrapperBase

import casi
from casi.cli import main
from casi.options import DECLARATIONS
from casi.trainers.trust import TRAINER_DEFAULTS
from casi_server import metrics
from casi_server.settings import read_settings
from harness.programs import output
from harness.servers import CasiServer
from harness.small_tokenizers import bytewise
from tests import manual
from tests.manual import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")])
SOURCES = ["benchmarks", "client", "deploy", "examples", "harness", "proto", "server", "tests"]


def option_rows():
    return [
        f"| `{name}` | `{option.default}` | {option.allowed} | {option.help} |"
        for name, option in DECLARATIONS.items()
    ]


def test_the_table_of_options_is_their_declarations():
    assert "\n".join(option_rows()) in (ROOT / "docs/api.md").read_text()


def test_every_error_is_in_the_table():
    errors = {each.__name__ for each in (casi.CasiError, *casi.CasiError.__subclasses__())}
    public = errors & set(casi.__all__)
    page = (ROOT / "docs/api.md").read_text()
    assert set(re.findall(r"^\| `(\w+Error)`", page, re.MULTILINE)) == public


def test_every_metric_is_described():
    exported = {
        family.name
        for metric in vars(metrics).values()
        if isinstance(metric, MetricWrapperBase)
        for family in metric.describe()
    }
    page = (ROOT / "docs/monitoring.md").read_text()
    assert set(re.findall(r"^\| `(casi_\w+?)(?:_total)?`", page, re.MULTILINE)) == exported


def links(page):
    tokens = [
        child for each in MarkdownIt().parse(page.read_text()) for child in each.children or ()
    ]
    targets = [token.attrs.get("href") or token.attrs.get("src") for token in tokens]
    return [target for target in targets if target and not target.startswith("http")]


def exists(folder, target):
    """An anchor is a heading in lower case, with hyphens for spaces and no other punctuation."""
    name, _, anchor = target.partition("#")
    path = folder / name
    if not (anchor and path.is_file()):
        return path.exists()
    headings = re.findall(r"^#+ (.*)", path.read_text().lower(), re.MULTILINE)
    return anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    targets = [page.name + link if link.startswith("#") else link for link in links(page)]
    assert [target for target in targets if not exists(page.parent, target)] == []


def test_the_readme_leads_to_every_page():
    linked = {ROOT / link for link in links(ROOT / "README.md")}
    assert set(PAGES) - linked == {ROOT / "README.md"}


def test_the_code_names_only_pages_that_exist():
    files = [path for name in SOURCES for path in (ROOT / name).rglob("*") if path.is_file()]
    text = b"\n".join(path.read_bytes() for path in files if path.suffix != ".pyc")
    named = {name.decode() for name in re.findall(rb"docs/[\w/-]+\.md(?:#[\w-]+)?", text)}
    assert [name for name in named if not exists(ROOT, name)] == []


def test_the_release_has_one_version():
    [version] = re.findall(
        r'^version = "(.*)"', (ROOT / "pyproject.toml").read_text(), re.MULTILINE
    )
    assert re.search(r"## (.*)", (ROOT / "CHANGELOG.md").read_text())[1] == version
    text = "".join(path.read_text() for path in [*PAGES, ROOT / "deploy/kustomization.yaml"])
    assert set(re.findall(r"(?:casi:|newTag: )(\d+\.[\d.]+)", text)) == {version}


@pytest.mark.parametrize("page", ["api.md", "method.md"])
def test_the_example_prints_what_its_comments_say(page, capsys):
    code = manual.example(page, "import casi")
    manual.run(code)
    assert capsys.readouterr().out.splitlines() == re.findall(r"print\(.*\)  # (.*)", code)


def test_the_readmes_example_prints_what_its_comments_and_its_picture_say(capsys, server):
    code = manual.example("../README.md", "print(")
    names = manual.run(code)
    assert capsys.readouterr().out.splitlines() == re.findall(r"print\(.*\)  # (.*)", code)

    picture = ElementTree.parse(ROOT / "docs/images/advantages.svg")

    def drawn(kind):
        texts = [each.text for each in picture.iterfind(f".//*[@class='{kind}']")]
        return [float(text.split()[-1].replace("\N{MINUS SIGN}", "-")) for text in texts]

    options = casi.Options(fusion="rrf").over(TRAINER_DEFAULTS)
    with casi.Client(server.address) as client:
        rollouts = client.assign(casi.Group(names["rollouts"], options=options)).rollouts
    assert drawn("reward") == [each.value for each in rollouts]
    assert drawn("credit") == [credit for each in rollouts for credit in each.credits]
    assert drawn("grpo") == [each.base_advantage for each in rollouts for _ in each.credits]
    assert drawn("advantage") == pytest.approx([a for each in rollouts for a in each.advantages])


def test_the_readmes_first_lines_credit_a_step():
    tokenizer = bytewise()
    turns = [("<search>a</search>", "It is Oslo."), ("<search>b</search>", "It is cold.")]
    parts = [[tokenizer.encode(text).ids for text in turn] for turn in turns]
    names = manual.run(
        manual.example("../README.md", "shape_tokens"),
        ids=[written + shown for written, shown in parts],
        mask=[[1] * len(written) + [0] * len(shown) for written, shown in parts],
        advantages=[1, -1],
        uids=[7, 7],
        tokenizer=tokenizer,
        answers=["Oslo", "Oslo"],
    )
    names["shaper"].client.close()
    beta = TRAINER_DEFAULTS.beta
    assert [(row[0], row[-1]) for row in names["advantages"]] == [(1 + beta, 0), (-1 - beta, 0)]


def test_the_demo():
    assert "and 0 when sent again" in output(sys.executable, ROOT / "examples/demo.py")


@pytest.mark.parametrize(
    ("page", "files", "served"),
    [
        ("guides/evaluator.md", {"clicks.py": "Clicks"}, {"Clicks"}),
        ("guides/operate.md", {"rank_v1.py": "Ranker", "rank_v2.py": "Ranker"}, {"v1", "v2"}),
    ],
)
def test_the_guides_servers_have_their_evaluators(page, files, served, tmp_path):
    _, *flags = shlex.split(manual.example(page, "casi-server --evaluator", "sh"))
    for file, name in files.items():
        source = f"class {name}:\n    version = '1'\n    def evaluate(self, pools): ...\n"
        (tmp_path / file).write_text(source)
        flags = [flag.replace(file, str(tmp_path / file)) for flag in flags]
    with CasiServer(*flags) as server, casi.Client(server.address) as client:
        assert set(client.describe().evaluators) == {*served, "builtin"}


def commands(group=main):
    context = click.Context(group)
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        yield from commands(command) if isinstance(command, click.Group) else [command]


@pytest.mark.parametrize("command", list(commands()), ids=lambda command: command.name)
def test_a_commands_help_gives_its_defaults(command):
    """Some flags' defaults apply later, when neither the flag nor a file has given a value."""
    context = click.Context(command, **command.context_settings)
    unexplained = [
        flag.name
        for flag in command.params
        if isinstance(flag, click.Option)
        and (flag.to_info_dict()["default"] or flag.name in (*DECLARATIONS, "server"))
        and "default: " not in flag.get_help_record(context)[1]
    ]
    assert unexplained == []


def test_the_servers_help_gives_its_defaults(capsys):
    with pytest.raises(SystemExit):
        read_settings(["--help"])
    flags = [" ".join(each.split()) for each in capsys.readouterr().out.split("\n  --")[1:]]
    assert len(flags) == len(type(read_settings([])).model_fields)
    assert [flag for flag in flags if "(default: " not in flag] == []
