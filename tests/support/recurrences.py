"""A recurrence that is written as loops, with a sum inside each of its steps."""

import numpy as np

from tests.support.samples import buffer, function


def damped(terms=37, start=0):
    """A script and its oracle. Each step's sum reads the state that the step before it left."""
    parameters = f"{buffer('x', (6, 5, start + terms))}, {buffer('y', (6, 5))}"
    body = f"""
for b in range(6):
    with T.sblock("row"):
        state = T.sblock_alloc_buffer(({start + terms},))
        total = T.sblock_alloc_buffer((1,))
        for d in range({start + terms}):
            state[d] = T.float32(1)
        for t in range(5):
            total[0] = T.float32(0.5)
            for d in range({start}, {start + terms}):
                term = x[b, t, d] * state[d]
                total[0] = term + total[0]
                state[d] = state[d] * T.float32(0.5) + term
            y[b, t] = total[0]
"""

    def oracle(x, _):
        state, totals = np.ones((6, terms)), []
        for step in x[:, :, start:].transpose(1, 0, 2):
            totals.append(0.5 + (step * state).sum(1))
            state = state * (0.5 + step)
        return np.stack(totals, 1)

    return function(parameters, body), oracle
