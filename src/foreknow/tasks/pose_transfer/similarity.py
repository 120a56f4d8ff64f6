"""The structural similarity (SSIM; Wang et al. 2004) of images `(examples, 3, height, width)` in [0, 1]."""

import torch
from torch import Tensor

_WINDOW_SIZE = 7
_LUMINANCE_CONSTANT = 0.01**2
_CONTRAST_CONSTANT = 0.03**2
_BESSEL_CORRECTION = _WINDOW_SIZE**2 / (_WINDOW_SIZE**2 - 1)
_BACKGROUND_TOLERANCE = 0.02


def _build_averaging_matrix(length: int, like: Tensor) -> Tensor:
    """Return `(windows, length)`. A product with it averages each window, many times faster than pooling."""
    window_starts = torch.arange(length - _WINDOW_SIZE + 1, device=like.device)
    offsets = torch.arange(length, device=like.device) - window_starts[:, None]
    return ((offsets >= 0) & (offsets < _WINDOW_SIZE)).to(like) / _WINDOW_SIZE


def compute_ssim_map(first: Tensor, second: Tensor) -> Tensor:
    """Return the SSIM of each 7 x 7 window, averaged over the channels: `(examples, height - 6, width - 6)`."""
    vertical = _build_averaging_matrix(first.shape[2], first)
    horizontal = _build_averaging_matrix(first.shape[3], first).T
    first_mean, second_mean, mean_of_squares, mean_of_products = (
        vertical @ (values @ horizontal) for values in (first, second, first * first + second * second, first * second)
    )
    squared_means = first_mean * first_mean + second_mean * second_mean
    product_of_means = first_mean * second_mean
    covariance = _BESSEL_CORRECTION * (mean_of_products - product_of_means)
    variance_sum = _BESSEL_CORRECTION * (mean_of_squares - squared_means)
    luminance = (2 * product_of_means + _LUMINANCE_CONSTANT) / (squared_means + _LUMINANCE_CONSTANT)
    return (luminance * (2 * covariance + _CONTRAST_CONSTANT) / (variance_sum + _CONTRAST_CONSTANT)).mean(1)


def _find_covered_windows(is_occupied: Tensor) -> Tensor:
    """Along one axis, mark the windows that overlap most with the range from the first to the last occupied pixel."""
    is_inside = (is_occupied.cumsum(1) > 0) & (is_occupied.flip(1).cumsum(1).flip(1) > 0)
    overlaps = is_inside.unfold(1, _WINDOW_SIZE, 1).sum(2)
    return overlaps == overlaps.amax(1, keepdim=True)


def compute_figure_ssim(images: Tensor, targets: Tensor) -> Tensor:
    """Return the mean SSIM `(examples,)` inside the bounding box of the pixels that differ from the target's corner.

    A uniform background therefore adds nothing to the score. In a photograph, the box is the entire image.
    """
    is_figure = (targets - targets[..., :1, :1]).abs().amax(1) > _BACKGROUND_TOLERANCE
    mask = _find_covered_windows(is_figure.any(2))[:, :, None] & _find_covered_windows(is_figure.any(1))[:, None]
    return (compute_ssim_map(images, targets) * mask).sum((1, 2)) / mask.sum((1, 2))
