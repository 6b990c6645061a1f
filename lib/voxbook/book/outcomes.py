"""Verdicts on predictions, from measurements."""

from enum import StrEnum

from voxbook.evaluation.study import Ratio

_MIN_EFFECT_SIZE = 0.03  # relative change below which variants count as equal, even if it is significant


class Verdict(StrEnum):
    HELD = "held"
    DID_NOT_HOLD = "did not hold"
    NO_DIFFERENCE = "no difference"

    @classmethod
    def of(cls, held: bool) -> "Verdict":
        return cls.HELD if held else cls.DID_NOT_HOLD

    @classmethod
    def of_ratio(cls, measured: Ratio, at_most: float) -> "Verdict":
        """`HELD` if `measured.value <= at_most`, else `DID_NOT_HOLD`.

        A predicted gain, `at_most <= 1`, gives `NO_DIFFERENCE` if the interval includes 1 or the change is negligible.
        """
        if at_most <= 1 and (measured.low <= 1 <= measured.high or abs(measured.value - 1) < _MIN_EFFECT_SIZE):
            return cls.NO_DIFFERENCE
        return cls.of(measured.value <= at_most)
