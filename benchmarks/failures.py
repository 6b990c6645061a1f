"""True and false positives of `Result.failed` on induced failures, on seeds that were not used to calibrate it."""

import numpy as np

from common import parse_subsets, record_result, require_samples
from voxbook.evaluation.failures import MAX_SUCCESS_ERROR, MIN_FAILURE_ERROR, SOURCES, run_trials


def main():
    for source in parse_subsets(__doc__, sources=list(SOURCES)).sources:
        seeds = range(1008, 1008 + (108 if source.endswith("slice") else 36))
        trials = run_trials(source, seeds, require_samples())
        errors, flagged = np.array([(trial.error, trial.result.failed) for trial in trials]).T
        is_failure, is_success = errors > MIN_FAILURE_ERROR, errors < MAX_SUCCESS_ERROR
        counts = {
            "failures": is_failure.sum(),
            "caught": flagged[is_failure].sum(),
            "successes": is_success.sum(),
            "flagged": flagged[is_success].sum(),
            "in between": (~is_failure & ~is_success).sum(),
        }
        record_result(
            "failures", {"case": source, "method": "voxbook"} | {name: int(count) for name, count in counts.items()}
        )


if __name__ == "__main__":
    main()
