"""Making estimated hyperparameters piecewise constant."""

from math import log2


def quantize_log_scale(value: float, steps_per_octave: int = 4) -> float:
    """Round a positive number to the nearest `2^(k / steps_per_octave)`.

    Every quantity that is estimated from the images and then held fixed goes through this. It becomes piecewise
    constant in the images, so its derivative is exactly zero and the implicit gradient may ignore it.
    """
    return float(2 ** (round(log2(value) * steps_per_octave) / steps_per_octave))
