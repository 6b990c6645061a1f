"""Install a wheel, and this repository's HEAD as a git URL, in clean environments, and register a pair in each.

Usage: PYTHON tools/check_install.py FIXED MOVING, with the Python version to check and two scans that are aligned, such
as the BrainWeb T1 and T2. Each installation is made read-only first. It takes a few minutes.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

# Displaces the moving header by a known rigid transform, so that the identity fails.
MEASUREMENT_SCRIPT = """
import sys, time
import numpy, voxbook
from scipy.spatial.transform import Rotation
from voxbook.registration.kernels import subgrid

fixed, moving = map(voxbook.load_image, sys.argv[1:])
matrix = numpy.eye(4)
matrix[:3, :3], matrix[:3, 3] = Rotation.from_euler("xyz", [6, -4, 7], degrees=True).as_matrix(), (6, -8, 5)
moving = voxbook.Image(moving.data, voxbook.Grid(moving.grid.shape, matrix @ moving.grid.to_world))
seconds = []
for _ in range(5):
    start_time = time.perf_counter()
    result = voxbook.register(fixed, moving)
    seconds.append(time.perf_counter() - start_time)
residuals = result.displacement - voxbook.AffineTransform(matrix).displacement(fixed.grid)
error = float(residuals[fixed.data > fixed.data.float().mean()].square().sum(-1).mean().sqrt())
fused = any(getattr(kernel, "signatures", None) for kernel in vars(subgrid).values())
print(f"Python {sys.version.split()[0]}: {error:.3f} mm RMS, {min(seconds):.2f} s, fused kernels: {fused}")
sys.exit(result.failed or not fused)
"""


def main(fixed: Path, moving: Path) -> None:
    with tempfile.TemporaryDirectory() as directory:

        def run_command(*command: object) -> None:
            subprocess.run(list(map(str, command)), cwd=directory, check=True)

        url = f"git+{ROOT.as_uri()}"
        run_command(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", url)
        for name, source in {"wheel": next(Path(directory).glob("*.whl")), "git": url}.items():
            run_command(sys.executable, "-m", "venv", name)
            run_command(f"{name}/bin/pip", "install", "--quiet", source)
            run_command("chmod", "-R", "a-w", name)
            try:
                run_command(f"{name}/bin/voxbook", "register", fixed, moving, "-o", f"{name}-output")
                run_command(f"{name}/bin/python", "-c", MEASUREMENT_SCRIPT, fixed, moving)
            finally:
                run_command("chmod", "-R", "u+w", name)


if __name__ == "__main__":
    main(*(Path(argument).resolve() for argument in sys.argv[1:]))
