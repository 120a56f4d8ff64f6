"""Losses that train a network p on a teacher q (Ganchev et al. 2010; Hu et al. 2016)."""

from typing import cast

import torch
from torch import Tensor

from foreknow.constraints.protocol import Teacher
from foreknow.data.outputs import IGNORE_INDEX
from foreknow.errors import DataError


def reduce_losses(losses: Tensor, target_counts: Tensor, reduction: str = "mean") -> Tensor:
    """Apply `reduction` to per-example `losses`. "mean" divides their sum by the sum of `target_counts`."""
    if reduction not in ("mean", "sum", "none"):
        raise DataError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}.")
    if reduction == "none":
        return losses
    return losses.sum() / target_counts.sum().clamp_min(1) if reduction == "mean" else losses.sum()


def _replace_ignore_index[Values](y: Values, ignore_index: int) -> Values:
    """Return `y` with `IGNORE` in place of `ignore_index`."""
    if isinstance(y, dict):
        return cast(Values, {key: _replace_ignore_index(target, ignore_index) for key, target in y.items()})
    if ignore_index == IGNORE_INDEX:
        return y
    target = cast(Tensor, y)
    return cast(Values, torch.where(target == ignore_index, IGNORE_INDEX, target))


def teacher_loss[Values](
    q: Teacher[Values], y: Values, reduction: str = "mean", ignore_index: int = IGNORE_INDEX
) -> Tensor:
    """Return −log q(y), the negative log-likelihood under the teacher (Ahmed et al. 2022).

    A network that is trained with this loss depends on the constraint at prediction time. An example whose targets
    violate a hard rule contributes −log p(y) instead, so the loss stays finite.

    Args:
        q: The teacher that a constraint returned for the batch.
        y: The targets: `(..., labels)` of 0 or 1 for `Labels`, `(...)` of indices for `Classes`, `(..., tokens)` of
            indices for `Tags`, or a dict of these.
        reduction: "mean" over the targets (labels, classes or tokens) that are neither masked nor ignored, "sum",
            or "none".
        ignore_index: The value in `y` that marks an unobserved target.

    Returns:
        A scalar, or one loss per example, of shape `(...)`, if `reduction` is "none".

    Example:
        >>> import torch, foreknow as fk
        >>> q = fk.Rules("dog -> animal", fk.Labels(["dog", "animal"]))(torch.zeros(2, 2))
        >>> fk.teacher_loss(q, torch.tensor([[1, 1], [1, 0]]), reduction="none")  # log 3; log 4 for the violation
        tensor([1.0986, 1.3863])
    """
    y = _replace_ignore_index(y, ignore_index)
    log_probs = q.log_prob(y)
    prior_log_probs, target_counts = q.prior.log_prob(y)
    violation_mask = log_probs == -torch.inf
    if violation_mask.any():
        log_probs = torch.where(violation_mask, prior_log_probs, log_probs)
    return reduce_losses(-log_probs, target_counts, reduction)


def imitation_loss[Values](q: Teacher[Values], marginals: Values | None = None, reduction: str = "mean") -> Tensor:
    """Return the cross-entropy CE(q, p), with no gradient through q. It requires no labels.

    Its gradient equals that of the semantic loss −log Z (Xu et al. 2018). Because q is recomputed from p at each
    step, repeated imitation makes soft rules act as hard rules. To prevent that, pass `marginals`.

    Args:
        q: The teacher that a constraint returned for the batch.
        marginals: Target probabilities with the shape of the logits, such as the marginals of a teacher for a frozen
            copy of the network. The default is `q.marginals`.
        reduction: "mean" over the unmasked variables (labels, classes or tokens), "sum", or "none".

    Returns:
        A scalar, or one loss per example, of shape `(...)`, if `reduction` is "none".

    Example:
        >>> import torch, foreknow as fk
        >>> logits = torch.zeros(2, requires_grad=True)
        >>> q = fk.Rules("dog -> animal", fk.Labels(["dog", "animal"]))(logits)
        >>> fk.imitation_loss(q, reduction="sum").backward()
        >>> logits.grad  # The marginals of p minus those of q.
        tensor([ 0.1667, -0.1667])
    """
    with torch.no_grad():
        marginals = q.marginals if marginals is None else marginals
    expected_log_probs, variable_counts = q.prior.compute_expected_log_prob(marginals)
    return reduce_losses(-expected_log_probs, variable_counts, reduction)


def distillation_loss[Values](
    q: Teacher[Values], y: Values, imitation: float = 0.5, reduction: str = "mean", ignore_index: int = IGNORE_INDEX
) -> Tensor:
    """Return (1 − π) · CE(y, p) + π · CE(q, p), where CE is the cross-entropy (Hu et al. 2016).

    A network that is trained with this loss does not depend on the constraint at prediction time.

    Args:
        q: The teacher that a constraint returned for the batch.
        y: The targets: `(..., labels)` of 0 or 1 for `Labels`, `(...)` of indices for `Classes`, `(..., tokens)` of
            indices for `Tags`, or a dict of these.
        imitation: The weight π of `imitation_loss`, in [0, 1].
        reduction: "mean" over the variables (labels, classes or tokens) that each term covers, "sum", or "none".
        ignore_index: The value in `y` that marks an unobserved target. It affects only CE(y, p).

    Returns:
        A scalar, or one loss per example, of shape `(...)`, if `reduction` is "none".

    Example:
        >>> import torch, foreknow as fk
        >>> q = fk.Rules("dog -> animal", fk.Labels(["dog", "animal"]))(torch.tensor([[2.0, -1.0]]))
        >>> fk.distillation_loss(q, torch.tensor([[1, 1]]), imitation=0.5)
        tensor(0.8263)
    """
    if not 0 <= imitation <= 1:
        raise DataError(f"imitation must be in [0, 1], got {imitation}.")
    log_probs, target_counts = q.prior.log_prob(_replace_ignore_index(y, ignore_index))
    supervised_loss = reduce_losses(-log_probs, target_counts, reduction)
    return (1 - imitation) * supervised_loss + imitation * imitation_loss(q, None, reduction)
