"""Full-batch optimization of the few weights or probabilities that knowledge leaves to be learned."""

from collections.abc import Callable

import numpy as np
import torch
from scipy import optimize
from torch import Tensor


def maximize_objective(
    objective: Callable[[Tensor], Tensor], start: Tensor, minimum: float | None = None, steps: int = 500
) -> Tensor:
    """Maximize `objective` by L-BFGS-B from the float64 vector `start`, with each entry at least `minimum`."""

    def compute_loss_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
        with torch.enable_grad():
            vector = torch.from_numpy(point).requires_grad_()
            value = -objective(vector)
            return value.item(), torch.autograd.grad(value, vector)[0].numpy()

    bounds = [(minimum, None)] * len(start)
    options = {"maxiter": steps}
    result = optimize.minimize(
        compute_loss_and_gradient, start.detach().numpy(), jac=True, method="L-BFGS-B", bounds=bounds, options=options
    )
    return torch.from_numpy(result.x)
