import re
from pathlib import Path

from arc.bench.record import format_of
from arc.bench.report.docs import BLOCK, MEASUREMENTS

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
PAGES = [README, *sorted((ROOT / "docs").rglob("*.md"))]
RESULTS = sorted((ROOT / "docs/results").glob("*.md"))


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def links(page):
    """The file and the anchor of each link within the repository."""
    for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        name, _, anchor = target.partition("#")
        yield (page.parent / name).resolve() if name else page, anchor


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_every_link_leads_somewhere():
    broken = [
        f"{page.name}: {file}#{anchor}"
        for page in PAGES
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_every_page_is_in_a_table_of_contents():
    listed = {file for page in (README, ROOT / "docs/results/README.md") for file, _ in links(page)}
    assert {page.resolve() for page in PAGES[1:]} - listed == set()


def test_the_results_pages_show_every_record_and_topic_pages_show_none():
    shown = {match["words"].split()[0] for page in RESULTS for match in BLOCK.finditer(page.read_text())}
    paths = (ROOT / MEASUREMENTS).glob("*.json")
    assert shown == {path.name for path in paths if format_of(path) != "arc-peer/1"}
    assert {page for page in PAGES if BLOCK.search(page.read_text())} <= {README, *RESULTS}


def test_no_table_of_results_is_written_by_hand():
    for page in RESULTS:
        assert page.name == "README.md" or "\n|" not in BLOCK.sub("", page.read_text()), page
