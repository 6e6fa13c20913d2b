"""Error measures between two versions of a network, from their outputs on the same inputs.

Every array is float64 with one row for each input. A mask or an offset that does not depend on the
weights inflates an output's variance without making it less sensitive to them. So each scale is
capped by the output's *response*: its change when every weight shrinks by a random factor.
"""

import math

import numpy as np
import scipy.special

_TEMPERATURE = 0.25  # Relative to the median margin.
_MEAN_Z_SCORE, _DENSITY_Z_SCORE = 3, 1.5
_TIE_QUANTILE, _NARROW_QUANTILE = 0.1, 0.3  # Quantiles of the margins.
# Margins are wider on training inputs than on new ones. So regardless of the margins, a relative
# change of 1% in the logits counts as changing this percentage of decisions between two classes.
# The slope grows with the number of classes, whose margins are narrower.
_MIN_SLOPE = 0.15
# If minority classes have under this fraction of the decisions, 3% of theirs counts as 1.8% of all.
_RARE_FRACTION, _RARE_WEIGHT = 1 / 3, 0.6
_RESPONSE_GAIN = 2  # The factors average a half, so a linear output responds by half of its size.


def compute_variances(outputs: np.ndarray, response: np.ndarray) -> np.ndarray:
    """Returns each output's variance over the inputs, capped by its scaled `response`."""
    variances = np.where(np.ptp(outputs, axis=0) > 0, outputs.var(axis=0), 0)
    return np.minimum(variances, _compute_response_energy(response))


def compute_error_scales(outputs: np.ndarray, response: np.ndarray) -> np.ndarray:
    """Returns the positive divisor of each output's squared change, for the measure `each output`.

    It is `compute_variances`, or for an output that is the same for all inputs, its square.
    """
    constant_scales = np.minimum(np.square(outputs[0]), _compute_response_energy(response))
    scales = np.where(
        np.ptp(outputs, axis=0) > 0, compute_variances(outputs, response), constant_scales
    )
    return np.where(scales > 0, scales, scales[scales > 0].min(initial=1))


def compute_upper_bound(samples: np.ndarray) -> np.ndarray:
    """Returns an upper confidence bound on the mean of `samples` along the first axis."""
    return samples.mean(axis=0) + _MEAN_Z_SCORE * samples.std(axis=0) / np.sqrt(len(samples))


class DecisionErrorEstimator:
    """Estimates the fraction of a classifier's decisions that another version of it changes."""

    def __init__(self, logits: np.ndarray, response: np.ndarray) -> None:
        """Computes the margins of the original `logits`.

        `logits` and `response` are `[N, ..., classes]`, or `[N]` or `[N, ..., 1]` for two classes.
        """
        self._shape, self._logits = logits.shape[1:], _expand_binary(logits)
        self._top_two_classes = np.argsort(self._logits, kind="stable")[..., -2:]
        self._margins = np.diff(np.take_along_axis(self._logits, self._top_two_classes, axis=-1))
        # An exact tie, as between two saturated outputs, is left to the count of changed decisions.
        positive_margins = self._margins[self._margins > 0] if self._margins.any() else np.ones(1)
        self._density = _estimate_density(positive_margins)
        # If one class has most of the decisions, the minority classes have a separate limit.
        decisions = self._logits.argmax(axis=-1)
        self._is_rare = decisions != np.bincount(decisions.ravel()).argmax()
        self._is_rare &= (self._is_rare.mean() < _RARE_FRACTION) & (self._margins[..., 0] > 0)
        self._rare_density = (
            _estimate_density(self._margins[self._is_rare]) if self._is_rare.any() else 0.0
        )
        self._temperature = _TEMPERATURE * np.median(positive_margins)
        variances = compute_variances(
            _centre_logits(self._logits), _centre_logits(_expand_binary(response))
        )
        self._total_variance = variances.sum() or 1.0

    def make_cotangents(self, noise: np.ndarray, rows: slice) -> np.ndarray:
        """Returns random cotangents of the logits of `rows`, for estimating sensitivities.

        `noise` is uniform, of the logits' shape. Half of the cotangents' energy is spread over all
        logits equally, and half over those that are near a tie.
        """
        probabilities = scipy.special.softmax(self._logits[rows] / self._temperature, axis=-1)
        uncertainty = probabilities * (1 - probabilities)
        importance = (1 + uncertainty / max(uncertainty.mean(), 1e-30)) / 2
        noise = _centre_logits(_expand_binary(noise))
        noise /= np.sqrt(np.square(noise).mean(axis=-1, keepdims=True)) + 1e-30
        cotangents = _centre_logits(noise * np.sqrt(importance / self._total_variance))
        is_binary = math.prod(self._shape[-1:]) == 1
        return (np.diff(cotangents) if is_binary else cotangents).reshape(-1, *self._shape)

    def estimate_error(self, logits: np.ndarray) -> float:
        """Returns a conservative estimate of the fraction of decisions that `logits` changes.

        `logits` are those of the first `len(logits)` inputs.
        """
        input_count, logits = len(logits), _expand_binary(logits)
        reference = self._logits[:input_count]
        margins = self._margins[:input_count].reshape(input_count, -1)
        change = _centre_logits(logits - reference)
        energies = np.square(change).reshape(input_count, -1).sum(axis=1)
        relative_change = math.sqrt(compute_upper_bound(energies) / self._total_variance)
        # Too few inputs change class for their count to suffice. The estimate is the density of
        # margins near zero, times how far margins move, of which half is towards zero.
        margin_shifts = np.diff(
            np.take_along_axis(change, self._top_two_classes[:input_count], -1)
        ).reshape(input_count, -1)
        mean_shift = compute_upper_bound(np.abs(margin_shifts).mean(axis=1)) / 2
        # Random shifts fix about as many decisions as they break, but narrowing undoes training.
        margin_decrease = max(
            -margin_shifts[margins <= np.quantile(margins, _NARROW_QUANTILE)].mean(), 0
        )
        is_changed = logits.argmax(axis=-1) != reference.argmax(axis=-1)
        rare_error = self._rare_density * mean_shift
        if (is_rare := self._is_rare[:input_count]).any():
            margin_shifts = margin_shifts.ravel()[is_rare.ravel()]
            rare_mean_shift = max(compute_upper_bound(np.abs(margin_shifts)) / 2, mean_shift)
            rare_error = max(
                self._rare_density * rare_mean_shift,
                _compute_fraction_lower_bound(is_changed[is_rare]),
            )
        return max(
            float(_RARE_WEIGHT * rare_error),
            float(self._density * (mean_shift + margin_decrease)),
            _MIN_SLOPE * math.sqrt(math.log2(change.shape[-1])) * relative_change,
            _compute_fraction_lower_bound(is_changed),
        )


def _compute_fraction_lower_bound(is_changed: np.ndarray) -> float:
    """Returns the fraction of true values minus its standard error, as a few occur by chance."""
    changed_count = int(is_changed.sum())
    return (changed_count - math.sqrt(changed_count)) / is_changed.size


def _estimate_density(margins: np.ndarray) -> float:
    """Returns the density of the positive `margins` near zero, plus its sampling error."""
    allowance = 1 + _DENSITY_Z_SCORE / math.sqrt(_TIE_QUANTILE * margins.size)
    return float(allowance * _TIE_QUANTILE / np.quantile(margins, _TIE_QUANTILE))


def _compute_response_energy(response: np.ndarray) -> np.ndarray:
    """Returns the scaled mean square of `response`, or infinity where it is not finite."""
    return np.nan_to_num(np.square(_RESPONSE_GAIN * response).mean(axis=0), nan=np.inf)


def _expand_binary(logits: np.ndarray) -> np.ndarray:
    """Expands a single logit z to the two logits (-z, z). Multiclass `logits` are unchanged."""
    logits = logits[:, None] if logits.ndim == 1 else logits
    return np.concatenate([-logits, logits], axis=-1) if logits.shape[-1] == 1 else logits


def _centre_logits(logits: np.ndarray) -> np.ndarray:
    return logits - logits.mean(axis=-1, keepdims=True)
