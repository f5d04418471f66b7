import numpy as np
import pytest

from fedsieve.tasks.classification import split_samples
from fedsieve_common.errors import ConfigError

LABELS = np.arange(6000) % 10


def top_class_share(shares):
    return np.mean([np.bincount(LABELS[share]).max() / len(share) for share in shares])


@pytest.mark.parametrize("split", ["iid", "dirichlet:0.01", "dirichlet:0.5", "classes:2"])
@pytest.mark.parametrize("sites", [5, 20, 500])
def test_every_sample_goes_to_one_site_and_every_site_can_train(split, sites):
    shares = split_samples(LABELS, sites, split, seed=0)
    assert len(shares) == sites
    assert sorted(np.concatenate(shares)) == list(range(len(LABELS)))
    assert min(map(len, shares)) >= 4


def test_splits_are_as_skewed_as_they_say():
    skews = [top_class_share(split_samples(LABELS, 20, split, 0)) for split in ("iid", "dirichlet:1", "dirichlet:0.1")]
    assert skews[0] < 0.15 < skews[1] < 0.5 < skews[2]
    assert {len(set(LABELS[share])) for share in split_samples(LABELS, 20, "classes:2", 0)} == {2}


@pytest.mark.parametrize(("sites", "split"), [(2000, "iid"), (3, "classes:2"), (3, "classes:11")])
def test_impossible_splits_are_refused(sites, split):
    with pytest.raises(ConfigError):
        split_samples(LABELS, sites, split, 0)
