"""Data that is held in memory goes to the nodes once, and rounds send only where it lies."""

import pickle

import numpy as np
import pytest

from fedtrain.data.encoders.finishing import Finishing
from fedtrain.data.prepared import CompactClient
from fedtrain.engines.ray import examples as ray_examples
from fedtrain.engines.ray.cluster import connect


@pytest.mark.parametrize("fits", [True, False])
def test_clients_arrive_whole(fits, cluster, monkeypatch):
    rng = np.random.default_rng(0)
    images = rng.integers(256, size=(90, 40, 40), dtype=np.uint8)
    table, labels = rng.normal(size=(90, 300)), rng.integers(5, size=90)
    clients = [
        CompactClient(str(a), b - a, x, labels[a:b], Finishing("none"))
        for a, b in [(0, 30), (30, 30), (30, 90)]
        for x in (images[a:b], {"image": images[a:b], "columns": table[a:b, 7::2]})
    ]
    if not fits:
        monkeypatch.setattr(ray_examples, "_MOST_OF_A_STORE", 0)
    with connect(cluster.address) as ray:
        shared = ray_examples.SharedExamples()
        detached, references = shared.detach(clients)
        assert len(references) == (3 if fits else 0)
        assert shared.detach(clients)[1] == references
        sent = pickle.dumps(detached)
        assert (len(sent) < 3000) == fits
        arrived = ray_examples.attach(pickle.loads(sent), ray.get(references))
        np.testing.assert_equal([c.load() for c in arrived], [c.load() for c in clients])
