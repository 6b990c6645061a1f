"""Create the virtual environments if necessary, then build the book or run the checks.

python run.py book [--help]        run the chapters, check their criteria, and build the site in _build/html
python run.py data                 download the sample scans
python run.py test [PYTEST ARGS]   run the tests
python run.py lint                 run ruff, mypy and import-linter
"""

import hashlib
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
SCRIPTS = "Scripts" if os.name == "nt" else "bin"
ENVIRONMENT, REFERENCE_ENVIRONMENT, UV_ENVIRONMENT = (ROOT / f".venv{suffix}" for suffix in ("", "-references", "-uv"))
UV_REQUIREMENT = "uv==0.14.1"
REFERENCE_PYTHON = ">=3.11,<3.14"  # ANTsPy and topolosses have no wheels for later versions

COMMANDS = {
    "book": [["python", "tools/build_book.py"]],
    "data": [["python", "-m", "voxbook.io.samples"]],
    "test": [["python", "-m", "pytest", "--numprocesses=logical", "--maxprocesses=4", "--dist=worksteal"]],
    "lint": [["ruff", "check"], ["ruff", "format", "--check"], ["mypy"], ["lint-imports"]],
}


def run_program(environment: Path, program: str, *arguments: str | Path) -> None:
    search_path = os.pathsep.join([str(environment / SCRIPTS), os.environ.get("PATH", "")])
    command = [environment / SCRIPTS / program, *arguments]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"PATH": search_path}, check=True)


def run_uv(*arguments: str | Path) -> None:
    if not shutil.which("uv", path=UV_ENVIRONMENT / SCRIPTS):
        venv.create(UV_ENVIRONMENT, clear=True, with_pip=True, symlinks=os.name != "nt")
        run_program(UV_ENVIRONMENT, "python", "-m", "pip", "install", "--quiet", UV_REQUIREMENT)
    run_program(UV_ENVIRONMENT, "uv", "--quiet", *arguments)


def create_environment(environment: Path, python: str, requirements: str) -> None:
    """Install `requirements` for the Python version `python`, which uv finds or downloads, unless that is done."""
    contents = [(ROOT / name).read_bytes() for name in (requirements, "pyproject.toml")]
    digest, stamp = hashlib.sha256(python.encode() + b"".join(contents)).hexdigest(), environment / "installed.txt"
    if stamp.exists() and stamp.read_text() == digest:
        return
    print(f"Installing {requirements} into {environment.name}; later runs skip this.", flush=True)
    run_uv("venv", "--clear", "--python", python, environment)
    run_uv("pip", "install", "--python", environment, "--requirements", requirements)
    stamp.write_text(digest)


def main(arguments: list[str]) -> None:
    if not arguments or arguments[0] not in COMMANDS:
        sys.exit(__doc__)
    if os.environ.get("VOXBOOK_DATA"):  # the chapters run in another directory
        os.environ["VOXBOOK_DATA"] = str(Path(os.environ["VOXBOOK_DATA"]).resolve())
    python = (ROOT / ".python-version").read_text().strip()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # uv installs no bytecode, so each process would compile torch
    create_environment(ENVIRONMENT, python, "requirements.txt")
    if arguments[0] == "test":
        try:
            create_environment(REFERENCE_ENVIRONMENT, REFERENCE_PYTHON, "tests/references.txt")
        except subprocess.CalledProcessError:
            if os.environ.get("CI"):
                raise
            print("The reference tools could not be installed, so the tests that need them are skipped.", flush=True)
    for command in COMMANDS[arguments[0]]:
        run_program(ENVIRONMENT, *command, *arguments[1:])


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except subprocess.CalledProcessError as error:
        sys.exit(error.returncode)
