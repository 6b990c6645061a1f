"""`voxbook batch` on 20 clinical pairs, as a whole command, against the same work in one warm process."""

import subprocess
import sys
import tempfile
from pathlib import Path

from common import record_result, require_samples, time_call
from voxbook.evaluation.clinical import list_clinical_pairs
from voxbook.jobs.cohort import read_cohort
from voxbook.jobs.pair import Settings


def main():
    with tempfile.TemporaryDirectory() as directory:
        table, pairs = Path(directory, "pairs.csv"), list_clinical_pairs(require_samples())[-20:]
        table.write_text("fixed,moving\n" + "".join(f"{fixed},{moving}\n" for fixed, moving in pairs))
        jobs = [row.job for row in read_cohort(table, Path(directory, "warm"), Settings(model="bspline"))]
        jobs[0].run()
        times = {"20 pairs, in one warm process": time_call(lambda: [job.run() for job in jobs])[1]}
        command = [sys.executable, "-m", "voxbook", "batch", table, "-o", Path(directory, "batch")]
        command += ["--model", "bspline"]
        for case in "20 pairs, batch", "20 pairs, batch again":
            times[case] = time_call(subprocess.run, command, check=True, capture_output=True)[1]
        for case, seconds in times.items():
            record_result("costs", {"case": case, "method": "voxbook", "seconds": seconds})


if __name__ == "__main__":
    main()
