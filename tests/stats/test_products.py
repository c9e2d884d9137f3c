from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from threadpoolctl import ThreadpoolController

from mechkit import stats

SAMPLES = np.random.default_rng(0).normal(size=(24, 40))


@pytest.fixture
def openblas():
    pools = ThreadpoolController().select(internal_api="openblas")
    if not (files := [pool["filepath"] for pool in pools.info() if "numpy" in pool["filepath"]]):
        pytest.skip("This numpy brings no OpenBLAS.")
    return pools.select(filepath=files)


def infer(values):
    groups = np.arange(len(values))
    return stats.sign_flip(values, groups), *stats.mean_interval(values, groups)


def test_resampling_takes_one_thread_and_leaves_the_users_setting(openblas, monkeypatch):
    product, during = np.tensordot, []

    def watched(*args, **kwargs):
        during.append(openblas.info()[0]["num_threads"])
        return product(*args, **kwargs)

    monkeypatch.setattr(np, "tensordot", watched)
    with openblas.limit(limits=2):
        infer(SAMPLES[0])
        assert during == [1, 1]
        assert openblas.info()[0]["num_threads"] == 2


def test_resampling_from_several_threads_leaves_the_setting_too(openblas):
    before = openblas.info()
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(infer, SAMPLES)) == list(map(infer, SAMPLES))
    assert openblas.info() == before
