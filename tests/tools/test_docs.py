"""Runs the examples of each page, and checks that the manual is complete."""

import dataclasses
import re

import pytest
from harness import ROOT
from pages import run_examples, runnable

import tritonbatch as tb

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", runnable(PAGES), ids=lambda page: page.name)
def test_the_examples_work(page, command, tmp_path, triton):
    run_examples(page, tmp_path, command, triton)


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page.name, target)


def test_the_reference_names_every_argument():
    text = (ROOT / "docs" / "reference.md").read_text()
    for kind in (tb.Input, tb.Output, tb.Options):
        assert [
            f.name for f in dataclasses.fields(kind) if f.init and f"`{f.name}" not in text
        ] == []
