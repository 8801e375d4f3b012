import os

import pytest
import torch
from helpers import shapes, trained_net
from hypothesis import settings

# The networks are tiny, and the tests run in parallel processes.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"
settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """Keep the record of trusted model files out of the user's own cache."""
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def net():
    """A small trained network with batch norm, for 3×12×12 images of four classes."""
    return trained_net()


@pytest.fixture
def batch(net):
    """Eight 8-bit images that `net` classifies correctly, and their labels."""
    images, labels = shapes(32, seed=1)
    correct = net(images).argmax(1) == labels
    return images[correct][:8], labels[correct][:8]
