"""Runs the examples of each page, and checks that the manual is complete."""

import dataclasses
import re
import shutil

import numpy as np
import pytest
from harness import ROOT
from pages import run_examples, runnable, write_files

import tritonbatch as tb
from tritonbatch.testing import LocalModel

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", runnable(PAGES), ids=lambda page: page.name)
def test_the_examples_work(page, command, tmp_path, triton):
    run_examples(page, tmp_path, command, triton)


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


def test_links_lead_somewhere():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            assert not anchor or anchor in anchors(target), (page.name, file, anchor)


def test_the_reference_names_every_argument():
    text = (ROOT / "docs" / "reference.md").read_text()
    for kind in (tb.Input, tb.Output, tb.State, tb.Options):
        assert [
            f.name for f in dataclasses.fields(kind) if f.init and f"`{f.name}" not in text
        ] == []


def test_the_readme_s_model_answers_as_its_loop_does(tmp_path):
    write_files(ROOT / "README.md", tmp_path)
    shutil.copy(tmp_path / "models/hidden/config.pbtxt", tmp_path / "loop")
    requests = [{"input_ids": [101, 7592, 102]}, {"input_ids": [101, 7592, 2088, 999, 102]}]
    with LocalModel(tmp_path / "loop") as loop, LocalModel(tmp_path / "models/hidden") as ours:
        for before, after in zip(loop.execute(requests), ours.execute(requests), strict=True):
            np.testing.assert_allclose(after["hidden"], before["hidden"], atol=1e-4)
