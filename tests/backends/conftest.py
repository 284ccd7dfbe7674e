import pytest

from genexp.models.packed_forward import PackedModel


@pytest.fixture
def passes(monkeypatch):
    """The number of tokens in each packed forward pass."""
    sizes, hidden = [], PackedModel.hidden
    monkeypatch.setattr(PackedModel, "hidden", lambda model, step: sizes.append(len(step.ids)) or hidden(model, step))
    return sizes
