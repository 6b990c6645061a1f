"""Run the chapters with papermill into a staging directory, then build that directory as the site.

A chapter that fails a criterion raises, which stops the build and leaves the earlier site in place. The paired
notebooks beside the sources are never written.
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor, as_completed
from multiprocessing import get_context
from pathlib import Path

import jupytext
import papermill
import yaml
from joblib import cpu_count
from verdict_table import format_verdict_table

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "_build"
_SLOW_CHAPTERS = "gate", "sheets", "battery"  # they start first, so that no worker is left to finish one alone


def list_chapters() -> dict[str, Path]:
    """The source path of each chapter in the table of contents, by name, relative to the root."""
    parts = yaml.safe_load((ROOT / "_toc.yml").read_text(encoding="utf-8"))["parts"]
    files = [Path(entry["file"] + ".py") for part in parts for entry in part["chapters"]]
    return {file.stem: file for file in files if file.parts[0] == "notebooks"}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python run.py book", description="Run the chapters and build the site.")
    parser.add_argument("--full", action="store_true", help="tune again, run more seeds, and store the tables")
    parser.add_argument(
        "--only",
        nargs="+",
        choices=list_chapters(),
        metavar="CHAPTER",
        help=f"build just these: {', '.join(list_chapters())}",
    )
    parser.add_argument(
        "-p", nargs=2, action="append", default=[], metavar=("NAME", "VALUE"), help="set a parameter, in YAML"
    )
    return parser.parse_args()


def stage_chapter(source: Path, stage: Path) -> tuple[Path, set[str]]:
    """Convert `source` to an unexecuted notebook in `stage`. Returns its path and its parameter names."""
    notebook = stage / source.with_suffix(".ipynb")
    notebook.parent.mkdir(parents=True, exist_ok=True)
    jupytext.write(jupytext.read(ROOT / source), notebook)
    return notebook, set(papermill.inspect_notebook(notebook))


def run_chapter(notebook: Path, directory: Path, parameters: dict[str, object]) -> bool:
    start_time = time.perf_counter()
    try:
        papermill.execute_notebook(
            notebook, notebook, parameters, kernel_name="python3", cwd=directory, progress_bar=False
        )
    except papermill.PapermillExecutionError as error:
        print(f"{notebook.stem} FAILED: {error.ename}: {error.evalue}\nIts run is in {notebook}", file=sys.stderr)
        return False
    print(f"{notebook.stem} passed in {time.perf_counter() - start_time:.0f} s", flush=True)
    return True


def run_chapters(sources: list[Path], stage: Path, parameters: dict[str, object], profile: str) -> None:
    """Run chapters in parallel, one thread each: a 2D solve gains little from more, and slows down under contention."""
    staged = {source: stage_chapter(source, stage) for source in sources}
    known = set().union(*(names for _, names in staged.values()))
    if unknown := set(parameters) - known:
        sys.exit(f"There is no parameter {', '.join(sorted(unknown))}. Choose from: {', '.join(sorted(known))}")
    workers = min(cpu_count(), len(sources), 4)  # a chapter can take 3 GB
    os.environ["OMP_NUM_THREADS"] = "1"
    print(f"Running {len(sources)} of the chapters in the {profile} profile, {workers} at a time", flush=True)
    with ProcessPoolExecutor(workers, get_context("spawn")) as pool:
        futures = []
        for source, (notebook, names) in sorted(staged.items(), key=lambda item: item[0].stem not in _SLOW_CHAPTERS):
            chapter_parameters = {
                name: value for name, value in ({"profile": profile} | parameters).items() if name in names
            }
            futures.append(pool.submit(run_chapter, notebook, ROOT / source.parent, chapter_parameters))
        if not all([future.result() for future in as_completed(futures)]):  # noqa: C419 (report every failure)
            sys.exit("The book was not built.")
    for notebook, _ in staged.values():
        remove_default_parameters(notebook)


def remove_default_parameters(path: Path) -> None:
    """Drop the cell that papermill adds if it only repeats the default profile."""
    notebook = jupytext.read(path)
    notebook.cells = [
        cell for cell in notebook.cells if cell.source.split() != ["#", "Parameters", "profile", "=", '"quick"']
    ]
    jupytext.write(notebook, path)


def main() -> None:
    arguments = parse_arguments()
    sources = [source for name, source in list_chapters().items() if name in (arguments.only or [name])]
    stage, site = (BUILD / "only-stage", BUILD / "only") if arguments.only else (BUILD / "stage", BUILD / "html")
    shutil.rmtree(stage, ignore_errors=True)
    for directory in "docs", "tools":
        shutil.copytree(ROOT / directory, stage / directory)
    for name in "_config.yml", "_toc.yml", "CHANGELOG.md":
        shutil.copy(ROOT / name, stage)
    if arguments.full and not arguments.p:
        os.environ["VOXBOOK_STORE_TABLES"] = "1"
    parameters = {name: yaml.safe_load(value) for name, value in arguments.p}
    run_chapters(sources, stage, parameters, "full" if arguments.full else "quick")
    (stage / "chapters-were-run").touch()
    command = ["jupyter-book", "build", "--quiet", stage]
    if arguments.only:  # links to other chapters are unresolved, so warnings are expected
        first, *others = (source.with_suffix("").as_posix() for source in sources)
        contents = {"root": first} | ({"entries": [{"file": file} for file in others]} if others else {})
        (stage / "_toc.yml").write_text(yaml.safe_dump(contents), encoding="utf-8")
        exit_status = subprocess.run(command, capture_output=True).returncode
    else:
        (stage / "docs" / "verdicts.txt").write_text(format_verdict_table(ROOT, stage, sources), encoding="utf-8")
        exit_status = subprocess.call([*command, "--warningiserror", "--keep-going"], stdout=subprocess.DEVNULL)
    if exit_status:
        sys.exit("The site did not build.")
    shutil.rmtree(site, ignore_errors=True)
    (stage / "_build" / "html").rename(site)
    print(f"The book is in {site / 'index.html'}")


if __name__ == "__main__":
    main()
