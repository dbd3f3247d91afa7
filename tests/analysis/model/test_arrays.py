import numpy as np
import pytest

from ticktrace_analysis.model.arrays import quantile


@pytest.mark.parametrize("ranks", range(1, 19))
@pytest.mark.parametrize("has_gaps", [False, True])
def test_a_quantile_of_each_step_is_numpys_lower_one(ranks, has_gaps):
    values = np.random.default_rng(ranks).random((2000, ranks), np.float32)
    if has_gaps:
        values[::7, 1:2] = np.nan
    for share in (0.1, 0.5, 1):
        expected = np.nanquantile(values[:50], share, axis=1, method="lower")
        assert quantile(values, share)[:50].tolist() == expected.tolist()
