"""The wheel, outside the checkout. `tools/check_install.py` does this in clean environments, which takes minutes."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest

# Hides the extras' libraries, and makes sure that it is the wheel's voxbook that runs.
CORE_ONLY = """
import os, sys
extras = "dask distributed pandas matplotlib pooch IPython nilearn joblib cc3d"
sys.modules.update(dict.fromkeys(extras.split()))
import voxbook.cli.main
assert voxbook.__file__.startswith(os.environ["PYTHONPATH"])
"""


@pytest.fixture(scope="module")
def run_python(fixtures, tmp_path_factory):
    directory = tmp_path_factory.mktemp("wheel")
    shutil.copytree(fixtures.parent / "lib", directory / "source/lib", ignore=shutil.ignore_patterns("*.egg-info"))
    for name in "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(fixtures.parent / name, directory / "source")
    build = "from setuptools.build_meta import build_wheel; build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd=directory / "source", check=True, capture_output=True)
    zipfile.ZipFile(next(directory.glob("*.whl"))).extractall(directory / "site")
    # numba may cache only where NUMBA_CACHE_DIR says, and it says nowhere: as if no directory could be written.
    environment = {"PYTHONPATH": str(directory / "site"), "NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator"}
    return lambda code, *arguments: subprocess.run(
        [sys.executable, "-c", CORE_ONLY + code, *arguments],
        cwd=directory,
        env=os.environ | environment | {"NUMBA_CACHE_DIR": ""},
        capture_output=True,
        text=True,
    )


def test_wheel_registers_without_extras_or_cache_directory(run_python):
    create_image = (
        "import numpy; a = numpy.sin(numpy.prod(numpy.indices((40, 40)), 0) / 90); voxbook.save_image(a, 'a.nii')\n"
    )
    process = run_python(create_image + "sys.exit(voxbook.cli.main.main())", "register", "a.nii", "a.nii", "-o", "out")
    assert (process.returncode, process.stdout.strip()) == (0, os.path.join("out", "report.html")), process.stderr  # noqa: PTH118


def test_missing_extra_is_named(run_python):
    process = run_python("sys.exit(voxbook.cli.main.main())", "batch", "pairs.csv", "-o", "out")
    (line,) = process.stderr.splitlines()
    assert process.returncode == 2 and "pip install 'voxbook[batch]'" in line
    assert "'voxbook[surfaces]'" in run_python("voxbook.cli.main.main()", "surface", "score", "a.tif", "b.tif").stderr
    assert "pip install 'voxbook[book]'" in run_python("import voxbook.io.samples").stderr
