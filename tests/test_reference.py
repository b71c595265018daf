"""The generated reference pages are current, and leave nothing out."""

import json
from typing import Annotated, Literal

import pytest
import typer

from docs.reference import generate
from pertoken.cli.bench.values import flag
from pertoken.spec.values import Spec
from pertoken.study.schema import schema_text


@pytest.mark.parametrize("name", generate.PAGES)
def test_a_page_is_current(name):
    stored = (generate.FOLDER / name).read_text("utf-8")
    assert stored == generate.page(name), f"docs/reference/{name} is stale; run `make docs`"


def schema_keys(node):
    if isinstance(node, dict):
        yield from node.get("properties", ())
        node = list(node.values())
    for child in node if isinstance(node, list) else ():
        yield from schema_keys(child)


def test_every_key_of_the_schema_has_a_row():
    first_cells = "".join(
        line.split(" | ")[0]
        for line in generate.page("study-keys.md").splitlines()
        if line[:1] == "|"
    )
    keys = set(schema_keys(json.loads(schema_text())))
    assert {"handoff", "load_nodes", "p99_return_ttft", "night"} < keys
    missing = {key for key in keys if f"`{key}`" not in first_cells}
    assert not missing, "add their tables to docs/reference/generate.py, and run `make docs`"


class Inner(Spec, frozen=True):
    """A nested struct."""

    told: int = 1
    """A field with a docstring."""
    untold: int = 2


class Outer(Spec, frozen=True):
    """A struct."""

    inner: Inner | None = None
    """A field."""


def test_a_nested_key_needs_a_description():
    with pytest.raises(generate.Undescribed, match=r'"untold".*make docs'):
        list(generate.section("outer", Outer))


@pytest.mark.parametrize("made", [flag("--new N", "", int, 3), flag("--new X", "", ("a", "b"))])
def test_a_default_or_choices_do_not_describe_a_flag_of_bench(made):
    with pytest.raises(generate.Undescribed, match=r"--new.*make docs"):
        generate.bench_flag(*made)


def test_a_default_does_not_describe_a_flag():
    def command(new: Annotated[int, typer.Option(help="Default: three.")] = 3):
        pass

    (app := typer.Typer(add_completion=False)).command()(command)
    with pytest.raises(generate.Undescribed, match=r"--new.*make docs"):
        list(generate.typer_flags(typer.main.get_command(app), command))


def test_a_row_key_needs_a_description(monkeypatch):
    monkeypatch.setitem(generate.LATENCY_MEANINGS, "visible_ttft", "")
    with pytest.raises(generate.Undescribed, match=r"median_visible_ttft_ms.*make docs"):
        generate.page("row-keys.md")


def test_a_finding_needs_a_definition(monkeypatch):
    monkeypatch.setattr(generate, "Code", Literal["unpriced", "new-finding"])
    with pytest.raises(generate.Undescribed, match=r"new-finding.*make docs"):
        generate.page("findings.md")
