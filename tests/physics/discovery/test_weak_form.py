import numpy as np

from foreknow.physics.discovery.weak_form import WeakForm


def test_covariance_is_that_of_the_integrals():
    rng = np.random.default_rng(0)
    shape = (30, 24)
    weak_form = WeakForm([np.sort(rng.random(shape[0])), np.linspace(0, 1, shape[1])], [3, 3], (1, 2), 100)
    gains = {(1, 0): rng.random(shape), (0, 2): rng.random(shape)}
    matrix = np.array(
        [
            sum(gain * weak_form.apply_adjoint(basis_vector, orders) for orders, gain in gains.items()).ravel()
            for basis_vector in np.eye(len(weak_form.active_rows))
        ]
    )
    noise = rng.normal(size=shape)
    integrals = sum(weak_form.integrate(gain * noise, [orders])[0] for orders, gain in gains.items())
    np.testing.assert_allclose(integrals, matrix @ noise.ravel())
    np.testing.assert_allclose(weak_form.compute_covariance(gains), matrix @ matrix.T, atol=1e-7)
