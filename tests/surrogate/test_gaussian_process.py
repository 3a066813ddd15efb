import numpy as np

from sr_moo import SearchSpace
from sr_moo.space.genome import Candidate
from sr_moo.surrogate.gaussian_process import GaussianProcessSurrogate

SMALL_SPACE = SearchSpace(["S_4_16_16", "S_4_24_16", "G_4_16_16", "C_4_16_16_1", "C_4_24_24_2"], slots=12, min_active=3)


def test_gaussian_process_fits_an_additive_function_and_is_most_certain_on_training_data():
    rng = np.random.default_rng(0)
    contributions = rng.normal(size=(2, 5))
    chains = list(dict.fromkeys(tuple(rng.integers(5, size=6)) for _ in range(80)))
    objectives = np.array([contributions[:, chain].sum(1) for chain in chains])
    candidates = list(map(Candidate, chains))
    surrogate = GaussianProcessSurrogate(SMALL_SPACE, candidates[:60], objectives[:60])
    mean, deviation = surrogate.predict(candidates)
    assert (np.abs(mean - objectives)[60:].mean(0) < 0.15 * objectives.std(0)).all()
    assert deviation[:60].max() < deviation[60:].max()
    for estimated, expected in zip(surrogate.compute_credits()[:, :, 2], contributions, strict=True):
        assert np.corrcoef(estimated, -expected)[0, 1] > 0.95
