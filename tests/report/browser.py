"""The page in a real Chromium, and what the command that it shows would write."""

import shlex
import shutil
from itertools import zip_longest
from pathlib import Path

import pytest
from typer.testing import CliRunner

from pertoken import report
from pertoken.cli.app import build_app

# What a document says. Without `html` it is the open page; with it, no script has run.
_FIGURES = """html => {
  const root = html ? new DOMParser().parseFromString(html, "text/html") : document;
  const texts = (selector) => [...root.querySelectorAll(selector)].map((e) => e.textContent);
  const cells = (row) => [...row.children].map((cell) => cell.textContent.replace(/\\s+/g, " "));
  // The rivals that differ are listed in the order of the report's own ranking.
  const caveat = (text) => text.replaceAll("`", "").replace(/^(Its rivals differ).*/, "$1");
  return {
    answers: texts(".sentence"),
    caveats: texts(".caveats li").map(caveat).sort(),
    rows: [...root.querySelectorAll("tr[data-trial]")].map((row) => cells(row).join(" | ")),
    winners: texts(".leader[data-standing=cheapest] [data-lead]"),
  };
}"""


@pytest.fixture(scope="module")
def tab():
    """A module's tests share one tab, since each new one starts a process."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        yield browser.new_page(offline=True)
        browser.close()


@pytest.fixture
def visit(tab, tmp_path, monkeypatch):
    """Open some results, or a file. Any error or request in the page fails the test."""
    monkeypatch.chdir(tmp_path)
    troubles = []
    listeners = {
        "pageerror": lambda error: troubles.append(error.stack),
        "requestfailed": lambda request: troubles.append(request.url),
        "console": lambda said: said.type == "error" and troubles.append(said.text),
    }

    def open_page(shown, width=1280, color_scheme="light"):
        (file,) = [shown] if isinstance(shown, Path) else report.write(shown, tmp_path / "a.html")
        tab.set_viewport_size({"width": width, "height": 900})
        tab.emulate_media(media="null", color_scheme=color_scheme)
        tab.goto(file.as_uri())
        return tab

    for event, listener in listeners.items():
        tab.on(event, listener)
    yield open_page
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert troubles == []


def type_in(page, **texts):
    """Fill boxes by name. A name that no box has is the key of a price."""
    for name, text in texts.items():
        page.fill(f'input:is([name="{name}"], [name="price of {name}"])', str(text))


def figures(page, html=None):
    return page.evaluate(_FIGURES, html)


def assert_its_command_agrees(page, sheet=""):
    """Run the command that the page shows, and compare the page with what Python alone wrote."""
    _, *words = shlex.split(page.text_content(".command pre").replace("SHEET", str(sheet)))
    done = CliRunner().invoke(build_app(["report"]), [*words, "--json"], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    ours, theirs = figures(page), figures(page, Path("report.html").read_text("utf-8"))
    pairs = (pair for part in ours for pair in zip_longest(ours[part], theirs[part]))
    differences = [pair for pair in pairs if pair[0] != pair[1]]
    assert ours["rows"]
    assert not differences, (words, differences)
