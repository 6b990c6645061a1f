"""The book's build: single chapters, parameter overrides and failures."""

import os
import shutil
import subprocess
import sys

import pytest

from voxbook.book.controls import build_controls


@pytest.fixture
def build_book(fixtures, tmp_path):
    """Runs the build in a copy of the book's sources."""
    for directory in "docs", "tools", "notebooks", "fixtures":
        shutil.copytree(fixtures.parent / directory, tmp_path / directory)
    for name in "_config.yml", "_toc.yml", "CHANGELOG.md":
        shutil.copy(fixtures.parent / name, tmp_path)
    command = [sys.executable, tmp_path / "tools/build_book.py"]
    import_path = os.pathsep.join(str(fixtures.parent / directory) for directory in ("lib", "tests"))
    environment = os.environ | {"PYTHONPATH": import_path}
    return lambda *arguments: subprocess.run([*command, *arguments], capture_output=True, text=True, env=environment)


def test_book_build_fails_only_for_broken_descriptor(build_book, tmp_path):
    one_group = "--only", "battery", "-p", "groups", '["rotation 15°, blobs"]'
    process = build_book(*one_group)
    assert not process.returncode, process.stderr
    page = tmp_path / "_build/only/notebooks/registration/battery.html"
    original_html = page.read_text(encoding="utf-8")
    assert "Worst rotation RMSE" in original_html and "Worst identity RMSE" not in original_html
    process = build_book(*one_group, "-p", "descriptor", "outside_descriptors:broken")
    assert process.returncode and "Worst rotation RMSE" in process.stderr
    assert page.read_text(encoding="utf-8") == original_html


def test_build_rejects_unknown_parameter(build_book):
    process = build_book("--only", "battery", "-p", "descripter", "mind")
    assert process.returncode and "no parameter descripter" in process.stderr


def test_plain_jupyter_book_build_fails_with_usage_hint(build_book, tmp_path):
    process = subprocess.run([shutil.which("jupyter-book"), "build", tmp_path], capture_output=True, text=True)
    assert process.returncode and "python run.py book" in process.stderr


def test_slider_change_reruns_registration():
    panel = build_controls()
    panel.update()
    initial_title = panel.result.get_suptitle()
    next(child for child in panel.children if child.description == "noise").value = 0.15
    errors = [float(title.split()[1]) for title in (initial_title, panel.result.get_suptitle())]
    assert errors[0] < 0.5 and errors[1] > 1.5 * errors[0]
