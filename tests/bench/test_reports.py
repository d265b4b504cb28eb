import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from matplotlib.figure import Figure
from msgspec import structs

from arc.bench import record
from arc.bench.report import docs as tables
from arc.bench.report.plot import plot
from arc.system.textfile import printable
from tests.bench.fakes import FakeEngine
from tests.config.support import python

ROOT = Path(__file__).parents[2]
H100 = "NVIDIA H100 80GB HBM3"


def test_the_docs_tables_agree_with_the_records():
    assert list(tables.outdated(ROOT)) == [], "run: arc bench docs"


@pytest.fixture
def ladder(bench, fakes):
    """Two arms, of which the first cannot hold the largest batch."""
    arms = ["--arm", "off: ARC_RAGGED_ADMISSION=0 --max-seqs 8", "--arm", "on:"]
    return bench(*arms, "--cell", "spread B=8,9 new=256", "--cell", "B=1 new=64")


@pytest.fixture
def tree(tmp_path, ladder):
    folder = tmp_path / "tree/docs/measurements"
    folder.mkdir(parents=True)
    shutil.copy(ROOT / "docs/measurements/peer.json", folder)
    finished = (ROOT / "docs/measurements/quality-135m.json").read_text()
    (folder / "quality.json").write_text(json.dumps(json.loads(finished) | {"complete": False}))
    record.save(structs.replace(ladder.record, gpu=H100, model="configs/Qwen3-8B"), folder / "ladder.json")
    return tmp_path / "tree"


def test_a_marker_is_filled_and_then_checked(arc, tree):
    page = tree / "README.md"
    example = "    <!-- bench: example.json -->\n"
    markers = (
        "<!-- bench: ladder.json view=peer arms=on svg=plot.svg -->\n<!-- bench: ladder.json view=arms -->\n"
    )
    page.write_text(f"Before.\n{example}{markers}After.\n")
    assert arc("docs", tree, "--check").status == 1
    assert arc("docs", tree).status == 0
    text = page.read_text()
    assert text.startswith(f"Before.\n{example}") and text.endswith("<!-- /bench -->\nAfter.\n")
    assert "| spread B=8 prompt=144 new=256 | on | 800.0 | 1.00 | 10.00 | 6.85 | 0.68x |" in text
    assert "| uniform B=1 prompt=144 new=64 | on | 100.0 | 1.00 | 10.00 | 6.66 | 0.67x |" in text
    assert "The peer generated other numbers of tokens: 256 for 64." in text
    assert "| off | 100.0 / 1.00 / 10.00 | VOID |" in text and "800.0 / 1.00 / 10.00, 8.00x" in text
    assert "mini-sglang 20fcd7f" in text and text.count("Qwen3-8B, dummy weights") == 2
    assert (tree / "plot.svg").exists()
    assert arc("docs", tree, "--check").status == 0

    page.write_text(text.replace("800.0", "900.0"))
    assert arc("docs", tree, "--check").status == 1
    arc("docs", tree)
    assert page.read_text() == text


def test_a_marker_may_leave_out_columns_and_the_command_but_no_caveat(arc, tree):
    (tree / "README.md").write_text("<!-- bench: ladder.json columns=arm,tok/s command=no -->\n")
    arc("docs", tree)
    text = (tree / "README.md").read_text()
    assert "\n| on | 800.0 |\n" in text and "`arc bench" not in text
    assert "dummy weights" in text and "VOID, off" in text


def test_copied_figures_need_their_method_and_are_shown_with_it(arc, tree):
    figures = {"format": "arc-figures/1", "hardware": "a GPU", "revision": "abc", "command": "time it"}
    figures["rows"] = [["kernel", "us"], ["merge", "3"]]
    (tree / "README.md").write_text("<!-- bench: kernels.json -->\n")
    (tree / "docs/measurements/kernels.json").write_text(json.dumps(figures))
    assert "method" in arc("docs", tree).stderr
    (tree / "docs/measurements/kernels.json").write_text(json.dumps(figures | {"method": "Timed."}))
    arc("docs", tree)
    assert (
        "| merge | 3 |\n\nTimed. On a GPU, at revision abc.\n\n`time it`" in (tree / "README.md").read_text()
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("absent.json", "cannot read"),
        ("peer.json", "has the format 'arc-peer/1'"),
        ("quality.json", "did not finish"),
        ("ladder.json view=pie", "no view named pie"),
        ("ladder.json arms=of", "no arm named of"),
        ("ladder.json cells=B=7", "no cell"),
        ("ladder.json colour=red", "not colour"),
        ("ladder.json columns=cell,speed", "speed"),
    ],
)
def test_a_bad_marker_is_named(arc, tree, words, message):
    (tree / "docs/page.md").write_text(f"<!-- bench: {words} -->\n")
    run = arc("docs", tree)
    assert run.status == 1 and "page.md" in run.stderr and message in run.stderr


def test_taking_turns_does_not_flatter_an_arm_beside_the_peer(arc, tree):
    shown = arc("show", tree / "docs/measurements/ladder.json", "--view", "peer", "--markdown", "-")
    assert "| off | 100.0 | 1.00 | 10.00 | 6.85 | 0.09x |" in shown.stdout


@pytest.fixture
def drawn(monkeypatch):
    """The number of points on each line of the plots that are saved."""
    counts, savefig = [], Figure.savefig

    def count_and_save(figure, *arguments, **options):
        counts.extend(len(line.get_xdata()) for axes in figure.axes for line in axes.lines)
        savefig(figure, *arguments, **options)

    monkeypatch.setattr(Figure, "savefig", count_and_save)
    return counts


def test_the_plot_draws_each_cell_that_passed(arc, ladder, tmp_path, drawn):
    assert arc("show", ladder.path, "--svg", tmp_path / "plot.svg").status == 3
    assert sorted(drawn) == [1, 1, 1, 2]
    assert "not drawn: 1" in "".join(ElementTree.parse(tmp_path / "plot.svg").getroot().itertext())
    assert arc("show", ladder.path, "--svg", "-").stdout == (tmp_path / "plot.svg").read_text()


def test_a_record_with_only_void_cells_gets_a_plot_that_says_so(ladder):
    void = [cell for cell in ladder.cells if not cell.passed]
    assert "not drawn: 1" in plot(structs.replace(ladder.record, cells=void))


def test_a_plot_is_stale_when_its_record_changes_but_not_when_matplotlib_does(arc, tree):
    (tree / "README.md").write_text("<!-- bench: ladder.json svg=plot.svg -->\n")
    arc("docs", tree)
    svg, saved = tree / "plot.svg", tree / "docs/measurements/ladder.json"
    svg.write_text(svg.read_text() + "<!-- as another version draws it -->")
    assert not tables.outdated(tree)
    before = record.load(saved)
    record.save(structs.replace(before, cells=[structs.replace(c, tok_s=1.0) for c in before.cells]), saved)
    assert svg in tables.outdated(tree)


def test_the_command_line_imports_matplotlib_only_for_a_plot():
    code = "import sys, arc.cli.commands.bench; print('matplotlib' in sys.modules)"
    assert python("-c", code).stdout == "False\n"


def test_a_plot_says_that_acceptance_was_simulated(arc, ladder):
    saved = json.loads(ladder.path.read_text())
    saved["arms"][0]["simulated_acceptance"] = 0.7
    ladder.path.write_text(json.dumps(saved))
    svg = ElementTree.fromstring(arc("show", ladder.path, "--svg", "-").stdout)
    assert "simulated, at 70%" in "".join(svg.itertext())


def test_a_table_never_overwrites_its_record(arc, ladder):
    run = arc("show", ladder.path, "--markdown", ladder.path)
    assert run.status == 2 and "named twice" in run.stderr and ladder.cells


def test_a_config_file_may_set_what_this_run_has_no_use_for(bench, fakes, tmp_path):
    (tmp_path / "arc.toml").write_text("[bench]\nrepeats = 6\n")
    assert bench("--cell", "B=2", "--config", tmp_path / "arc.toml").status == 0


def test_isolating_replaces_a_fill_cell(bench, fakes):
    arms = ("--arm", "a", "--arm", "b")
    cells = bench("--cell", "B=32 prompt=fill", *arms, "--isolate").cells
    assert [(cell.arm, cell.passed, cell.unresolved) for cell in cells] == [
        (arm, True, False) for arm in "ab"
    ]


def test_capacity_shows_what_was_really_held(arc, ladder):
    row = arc("show", ladder.path, "--view", "capacity", "--arms", "on").stdout.splitlines()[1]
    assert row.split()[2:6] == ["auto", "1,000", "65,536", f"{1148 + 144 + 9 * 255:,}"]


def test_the_latency_view_names_the_fastest_replay_within_its_limits(arc, bench, fakes, tmp_path, drawn):
    trace = tmp_path / "trace.csv"
    trace.write_text("time,prompt tokens,output tokens\n" + "".join(f"{i},900,5\n" for i in range(30)))
    run = bench("--trace", trace, "--speed", "4,2,100", "--svg", tmp_path / "plot.svg")
    assert "100 ms: 4x" in arc("show", run.path, "--view", "latency").stdout
    assert drawn == [3] * 4


def test_compare_gives_b_over_a_and_warns_of_other_hardware(arc, bench, fakes):
    before = bench("--cell", "B=2")
    fakes.kinds["new"] = type("Engine", (FakeEngine,), {"step_seconds": 0.005})
    after = bench("--cell", "B=2", "--arm", "new")
    same = arc("compare", before.path, after.path)
    assert (same.status, same.stderr) == (0, "") and "2.00x" in same.stdout

    after.path.write_text(json.dumps(json.loads(after.path.read_text()) | {"gpu": H100}))
    assert "the hardware differs" in arc("compare", before.path, after.path).stderr
    assert "no arm and cell in common" in arc("compare", before.path, bench("--cell", "B=3").path).stderr


@pytest.mark.parametrize(
    "name", ["<script>alert(1)</script>", "![a](b) *c* _d_ &lt; \\| `", "# a\n\n| b", "a\x1b[2J\x00\uffff"]
)
def test_a_users_text_stays_text(arc, ladder, tmp_path, name):
    cells = [structs.replace(cell, arm=f"{name} {cell.arm}", reason=name) for cell in ladder.cells]
    record.save(structs.replace(ladder.record, model=name, command=name, cells=cells), ladder.path)
    shown = arc("show", ladder.path, "--markdown", tmp_path / "md", "--svg", tmp_path / "svg")
    text = printable(name)
    assert shown.stdout.replace("\n", "").isprintable() and text in shown.stdout
    assert f"{text}, dummy weights" in "".join(ElementTree.parse(tmp_path / "svg").getroot().itertext())
    rendered = MarkdownIt().enable("table").render((tmp_path / "md").read_text())
    page = ElementTree.fromstring(f"<div>{rendered}</div>")
    assert {each.tag for each in page.iter()} <= {
        "div",
        "table",
        "thead",
        "tbody",
        "tr",
        "th",
        "td",
        "p",
        "code",
    }
    assert f"{text} on" in [cell.text for cell in page.iter("td")] and page.find("p").text.startswith(text)


@pytest.mark.parametrize("option", ["--markdown", "--svg"])
def test_a_full_disk_is_one_line(arc, ladder, option):
    shown = arc("show", ladder.path, option, "/dev/full")
    assert (shown.status, shown.stderr) == (1, "Error: cannot write /dev/full: No space left on device\n")
