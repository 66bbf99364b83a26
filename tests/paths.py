"""An fp32 session against transformers' logits, on each way of feeding it."""

import numpy as np

ROWS = np.random.default_rng(0).integers(256, size=(3, 64)).tolist()


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=3e-4, rtol=0)


def check_every_path(session, expected):
    """A prompt, cached tokens and a ragged batch. `expected` are the logits of `ROWS`."""
    close(session.feed_all(ROWS[:1])[0], expected[0])
    for lengths, steps in (([3], 61), ([50, 1, 25], 14)):
        session.reset()
        rows = [row[:length] for row, length in zip(ROWS, lengths, strict=False)]
        for step in range(steps):
            ends = [length + step for length in lengths]
            close(session.feed(rows), [expected[n][end - 1] for n, end in enumerate(ends)])
            rows = [ROWS[n][end : end + 1] for n, end in enumerate(ends)]
