"""Array-only plans, and the back ends that run them.

`plans` declares what is computed, `backend` is the protocol that a back end implements, and `registry` selects a back
end by plan type, device type and semiring. A new back end is one package beside `numba` and `torch`, plus its
`register_backend` calls in `registry`.
"""
