import pytest
from generators import write_generator

from tritonbatch._generation.network import SteppedNetwork
from tritonbatch.testing import LocalModel


@pytest.fixture
def load(tmp_path):
    models = []

    def load(net, *arguments, **more):
        folder = write_generator(tmp_path / f"m{len(models)}", net, *arguments, **more)
        models.append(LocalModel(folder))
        return models[-1]

    yield load
    for each in models:
        each.close()


@pytest.fixture
def steps(monkeypatch):
    """For each step, the number of tokens that each of its rows adds."""
    seen, step = [], SteppedNetwork.step

    def watched(self, pool, runs, wanted):
        seen.append([len(run.tokens) for run in runs])
        return step(self, pool, runs, wanted)

    monkeypatch.setattr(SteppedNetwork, "step", watched)
    return seen
