import pytest

import streamcopy as sc


@pytest.fixture
def uploads(monkeypatch):
    """The values of each layer that is uploaded."""
    seen, kind = [], sc.torch._values.Values
    upload = kind.upload
    monkeypatch.setattr(kind, "upload", lambda self, *a: seen.append(self) or upload(self, *a))
    return seen
