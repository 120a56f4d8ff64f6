"""The interfaces between a constraint and a training loop."""

from collections.abc import Sequence
from typing import Any, Protocol

from torch import Tensor

from foreknow.constraints.prior import Prior


class Teacher[Values](Protocol):
    """The distribution q(y) ∝ p(y) · exp(λ f(x, y)), which a constraint returns for a batch.

    p is the network's distribution, f the constraint's score and λ its confidence. q maximizes λ E_q[f] − KL(q ‖ p)
    (Ganchev et al. 2010). `Values` is `Tensor`, or a dict of tensors if the outputs are a dict. In the shapes of the
    members, `...` stands for the batch dimensions. An assignment y has shape `(..., labels)` for `Labels`, `(...)` for
    `Classes` and `(..., tokens)` for `Tags`.

    Example:
        >>> import torch, foreknow as fk
        >>> q = fk.Rules("dog -> animal", fk.Labels(["dog", "animal"]))(torch.zeros(2))
        >>> q.log_partition.exp()  # The rule allows 3 of the 4 equally probable assignments.
        tensor(0.7500)
        >>> q.marginals
        tensor([0.3333, 0.6667])
    """

    approximate: bool
    """Whether the results are estimates. `mode` and `sample` satisfy the hard rules in both cases."""

    @property
    def prior(self) -> Prior:
        """The network's distribution p."""

    @property
    def log_partition(self) -> Tensor:
        """log Z = log E_p[exp(λ f)], of shape `(...)`."""

    @property
    def marginals(self) -> Values:
        """The probability under q of each label, class or tag, with the shape of the logits."""

    @property
    def mode(self) -> Values:
        """The most probable assignment under q."""

    def log_prob(self, y: Values) -> Tensor:
        """Return log q(y), of shape `(...)`."""

    def sample(self, sample_shape: Sequence[int] | int = ()) -> Values:
        """Return assignments sampled from q, with `sample_shape` as leading dimensions."""


class Constraint[Values](Protocol):
    """Knowledge in the form of a score f(x, y) of an input x and an assignment y.

    `Values` is `Tensor`, or a dict of tensors if the outputs are a dict. A constraint on outputs that do not define a
    distribution, such as the residual of an equation, implements only `penalty`.

    Example:
        >>> import torch, foreknow as fk
        >>> constraint = fk.Rules("dog -> animal", fk.Labels(["dog", "animal"]))
        >>> constraint(torch.tensor([3.0, -1.0])).mode
        tensor([True, True])
        >>> constraint.penalty(torch.zeros(2)).detach()  # The probability under p of violating the rule.
        tensor(0.2500)
    """

    def __call__(self, logits: Values, **context: Any) -> Teacher[Values]:
        """Return the teacher for a batch.

        Args:
            logits: `(..., labels)`, `(..., classes)`, `(..., tokens, tags)`, or a dict of these.
            context: Other data that the score reads, such as `mask` and `inputs`.
        """

    def penalty(self, logits: Values, **context: Any) -> Tensor:
        """Return −λ E_p[f], of shape `(...)`. The arguments are those of `__call__`."""
