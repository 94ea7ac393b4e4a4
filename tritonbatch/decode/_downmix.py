"""Mixes channels to one, so that a channel with inverted polarity does not cancel another."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

Samples = NDArray[np.float32]  # A block is [samples, channels], and its mix is [samples].

# Over a whole recording, this correlation is far from that of ordinary stereo. A held note can
# reach it for a moment, so one block overrules the whole only if its channels are nearly copies.
_RECORDING_CORRELATION, _BLOCK_CORRELATION = 0.5, 0.98
_LEAST_BLOCK_SAMPLES = 1024  # Fewer samples can be correlated by chance.


class Downmix:
    """Averages the blocks of one recording, and measures their polarity on the way."""

    def __init__(self) -> None:
        self._covariances: dict[int, NDArray[np.float64]] = {}  # Joined files differ in channels.
        self._block_signs: list[Samples] = []

    def average(self, block: Samples) -> Samples:
        count, channels = block.shape
        signs = np.zeros(channels, np.float32)
        if channels > 1:
            centred = np.ascontiguousarray(block.T)
            centred = centred - centred.mean(1, keepdims=True)
            covariance = (centred @ centred.T).astype(np.float64)
            self._covariances[channels] = self._covariances.get(channels, 0) + covariance
            if count >= _LEAST_BLOCK_SAMPLES:
                signs = _signs(covariance, _BLOCK_CORRELATION)
        self._block_signs.append(signs)
        return block[:, 0] if channels == 1 else block @ np.full(channels, 1 / channels, np.float32)

    def correction(self) -> Callable[[Samples], Samples] | None:
        """Mixes the same blocks again with inverted channels turned over. None if none is."""
        overall = {
            channels: _signs(covariance, _RECORDING_CORRELATION)
            for channels, covariance in self._covariances.items()
        }
        signs = [np.where(own, own, overall.get(len(own), own)) for own in self._block_signs]
        if not any(each.min() < 0 for each in signs):
            return None
        shares = (np.where(each, each, np.float32(1)) / len(each) for each in signs)
        return lambda block: block @ next(shares)


def _signs(covariance: NDArray[np.float64], threshold: float) -> Samples:
    """Each channel's polarity, by the earlier channel that is most like it, or 0 if none is."""
    power = covariance.diagonal()
    # The mean power is the divisor, because a much quieter channel cannot cancel a loud one.
    correlation = covariance / np.maximum((power[:, None] + power) / 2, 1e-30)
    signs = np.zeros(len(power), np.float32)
    for channel in range(1, len(power)):
        closest = np.abs(correlation[channel, :channel]).argmax()
        if abs(correlation[channel, closest]) > threshold:
            signs[channel] = np.sign(correlation[channel, closest]) * (signs[closest] or 1)
    return signs
