"""A session's memory follows the tokens that it was fed, and not its capacity."""

import gc

import psutil
import pytest

from builds import Builds, load
from paths import ROWS, close
from tiny import oracle, write_model

CONTEXT, BATCH = 8192, 32
WHOLE_CACHE = BATCH * CONTEXT * 2 * 2 * 4 * 32 * 4  # 537 MB
KINDS = {
    "onnxruntime": ("onnxruntime", {}),
    "openvino": ("openvino", {}),
    "static": ("onnxruntime", {"static": {"context": CONTEXT, "window": 8}}),
}


@pytest.fixture(scope="module")
def long(tmp_path_factory):
    root = tmp_path_factory.mktemp("long")
    keys = {"max_position_embeddings": CONTEXT, "num_key_value_heads": 4}
    return Builds(write_model(root / "model", **keys), root)


@pytest.mark.parametrize("kind", KINDS)
def test_short_rows_take_little_of_a_long_context(long, kind):
    runtime, keys = KINDS[kind]
    session = load(long.variant(runtime, "fp32", **keys), capacity=CONTEXT)
    gc.collect()
    before = psutil.Process().memory_info().rss
    session.prepare(BATCH)
    session.feed([ROWS[0][:8]] * BATCH)
    session.feed([[1]] * BATCH)
    assert psutil.Process().memory_info().rss - before < WHOLE_CACHE / 8


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
def test_a_cache_keeps_its_tokens_as_it_grows(long, runtime):
    rows = [row * 3 for row in ROWS]
    session, expected = load(long.variant(runtime, "fp32"), CONTEXT), oracle(long.source, rows)
    done = [0, 0, 0]
    for counts in [(30, 2, 9), *[(1, 1, 1)] * 5, (40, 1, 3), *[(1, 1, 1)] * 60]:
        fed = [row[at : at + count] for row, at, count in zip(rows, done, counts, strict=True)]
        done = [at + count for at, count in zip(done, counts, strict=True)]
        close(session.feed(fed), [own[at - 1] for own, at in zip(expected, done, strict=True)])
