"""The manual's commands, studies, code and links are true."""

import re
import shlex
from pathlib import Path

import pytest
import typer

import pertoken
from pertoken.cli import VERBS
from pertoken.cli.app import build_app
from pertoken.cli.bench import flags as bench_flags
from pertoken.study.reader import read_study
from tests.results.builder import closed_loop, store_run, trial

ROOT = Path(__file__).parents[1]
PAGES = {page: page.read_text("utf-8") for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]}
MANUAL = "\n".join(text for _, text in sorted(PAGES.items()))


def blocks(language, text=MANUAL):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.M | re.S)


@pytest.mark.parametrize("line", re.findall(r"^pertoken .*", "".join(blocks("sh")), re.M))
def test_a_command_is_understood(line):
    _, verb, *words = shlex.split(line, comments=True)
    if verb == "bench":
        assert bench_flags.parse(words).base_url
    else:
        command = typer.main.get_command(build_app(VERBS)).commands[verb]
        assert command.make_context(verb, words).args == []


@pytest.mark.parametrize("text", blocks("yaml"), ids=lambda text: text.split()[0])
def test_a_study_reads(text, tmp_path):
    (tmp_path / "requests.csv").write_text("time_s,input_tokens,output_tokens\n0,9,9\n1,9,9\n")
    (file := tmp_path / "study.yaml").write_text(text, "utf-8")
    assert read_study(file).experiments


@pytest.fixture
def demo_results(tmp_path, monkeypatch):
    """Work in a folder that holds `results/demo` and the repository's studies."""
    monkeypatch.chdir(tmp_path)
    Path("studies").symlink_to(ROOT / "studies")
    store_run(Path("results/demo"), trial("cpu"))
    cheaper_but_slow = closed_loop(concurrency=60, ttft=3)
    store_run(Path("results/demo"), trial("cpu", concurrency=60), cheaper_but_slow)


@pytest.mark.parametrize("code", blocks("python"), ids=lambda code: code.split()[0])
def test_a_python_example_runs(code, demo_results):
    """An example that needs a server or the network is only compiled."""
    used = set(re.findall(r"\bpertoken\.(\w+)\(", code))
    assert used <= set(pertoken.__all__)
    compiled = compile(code, "example", "exec")
    if not used & {"run", "tune", "bench", "plan"}:
        exec(compiled, {})


def test_the_python_example_picks_the_cheapest_row_within_the_slo(demo_results):
    names = {}
    exec(blocks("python", PAGES[ROOT / "docs/results.md"])[0], names)
    assert min(names["rows"], key=lambda row: row.usd_per_million_output).meets_slo is False
    # 4 users send 4 / 0.3 s requests a second, so a peak of 40 × 1.2 needs 4 copies.
    assert names["best"].usd_per_month == pytest.approx(4 * 0.05 * 730)


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", PAGES[page]):
        file = (page.parent / target).resolve() if target else page
        assert file.exists(), target
        headings = re.findall(r"^#+ (.*)", PAGES.get(file, ""), re.M)
        assert anchor in [
            "",
            *(re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings),
        ]
