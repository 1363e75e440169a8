"""The docs name what exists."""

import re
import runpy
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_settings_page_is_current() -> None:
    page = runpy.run_path(str(ROOT / "ops" / "settings_page.py"))
    assert page["PAGE"].read_text() == page["render"](), "run `python ops/settings_page.py`"


def test_the_settings_page_has_every_setting() -> None:
    sections = runpy.run_path(str(ROOT / "ops" / "settings_page.py"))["SECTIONS"].values()
    listed = {name for kind in sections for name in kind.__annotations__}
    assert {name for kind in sections for name in kind.model_fields} - listed == set()


def test_the_readme_links_to_every_page() -> None:
    linked = set(re.findall(r"\]\(docs/([\w-]+\.md)", (ROOT / "README.md").read_text()))
    assert linked == {page.name for page in (ROOT / "docs").glob("*.md")}


def test_each_guarantee_cites_tests_that_exist() -> None:
    cited = set(re.findall(r"`((?:faults|cli|ops)/[\w/]+\.py)`", (ROOT / "docs" / "guarantees.md").read_text()))
    assert [name for name in cited if not (ROOT / "tests" / name).exists()] == []
    assert cited >= {f"faults/{path.name}" for path in (ROOT / "tests" / "faults").glob("test_*.py")}


def prose(page: Path) -> str:
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page: Path) -> set[str]:
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_each_link_leads_to_a_file_and_a_heading() -> None:
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!https?://)([^)]+)\)", prose(page))]
    broken = []
    for page, link in links:
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{page.name}: {link}")
    assert links
    assert broken == []


def test_each_source_file_that_is_named_exists() -> None:
    """A page may give only the end of a path."""
    folders = ("shared", "services", "tests", "ops", "examples")
    files = [path.as_posix() for folder in folders for path in (ROOT / folder).rglob("*.*")]
    named = {name for page in PAGES for name in re.findall(r"[` ]([\w/]+\.(?:py|lua))\b", prose(page))}
    missing = {name for name in named if not any(file.endswith(f"/{name}") for file in files)}
    assert missing == {"services/headrace_worker/tasks/headline.py", "headlines.py"}  # the reader writes these
