"""Experts and tables cross the link only where a token chooses them."""

import pytest

from support.models import DEVICE, assert_same, nn, places_of, tokens, torch, twins

pytestmark = pytest.mark.usefixtures("without_gradients")


class Stacked(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.stack = nn.Linear(48, 8), nn.Parameter(torch.rand(8, 48, 48) / 48)

    def expert(self, number, row):
        return row @ self.stack[number]

    def forward(self, x):
        chosen = self.router(x).argmax(-1).tolist()
        return torch.stack([*map(self.expert, chosen, x)]).sin()


class Listed(Stacked):
    def __init__(self):
        super().__init__()
        self.stack, self.experts = None, nn.ModuleList(nn.Linear(48, 48) for _ in range(8))

    def expert(self, number, row):
        return self.experts[number](row)


def three(kind):
    return lambda: nn.Sequential(kind(), kind(), kind())


def x(count):
    return torch.rand(count, 48, generator=torch.Generator().manual_seed(count)).to(DEVICE)


@pytest.mark.parametrize("kind", [Stacked, Listed])
def test_few_tokens_read_them_in_place_and_many_upload_them(kind, uploads, monkeypatch):
    monkeypatch.setattr("streamcopy.torch._weights._LEAST_COMPRESSED_BYTES", 0)
    (model, resident, _), counts = twins(three(kind)), []
    for count in 1, 4, 5, 1, 40:
        uploads.clear()
        assert_same(model(x(count)), resident(x(count)))
        counts.append(len(uploads))
    assert (counts, places_of(model)) == ([0, 0, 3, 0, 3], ["host"] * 3)


def test_the_address_of_the_first_run_lasts():
    class Keeping(Stacked):
        def forward(self, x):
            addresses.setdefault(self, self.stack.data_ptr())
            return super().forward(x)

    addresses, (model, _, _) = {}, twins(three(Keeping))
    model(x(40))
    assert [*addresses.values()] == [each.stack.data_ptr() for each in model]


def test_writes_and_views_in_place_are_kept():
    class Writing(Stacked):
        def forward(self, x):
            self.stack.data[0].mul_(2)
            self.kept = self.stack[1] if len(x) == 1 else None
            return super().forward(x)

    model, resident, offloaded = twins(three(Writing))
    for count in 1, 9, 1, 9, 2:
        assert_same(model(x(count)), resident(x(count)))
    offloaded.close()
    assert_same(model.state_dict(), resident.state_dict())


def test_convolutions_are_no_experts_and_compress_true_is_obeyed(uploads):
    convolutions, _, _ = twins(three(lambda: nn.Conv1d(8, 8, 1)))
    convolutions(x(8)[:, :1].T[..., None][0])
    assert len(uploads) == 3
    assert places_of(twins(three(Stacked), compress=True)[0]) == ["stash"] * 3


def test_a_table_is_never_uploaded_and_needs_no_slot(uploads):
    def make():
        inner = nn.Sequential(nn.Embedding(8192, 48), nn.Linear(48, 48))
        return nn.ModuleList([nn.ModuleDict({"a": Tables(inner)}), nn.Embedding(40_000, 48)])

    class Tables(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.table, self.linear = inner

        def forward(self, words):
            return self.linear(self.table(words))

    model, resident, offloaded = twins(make)
    for words in tokens(), tokens(1, 3000):
        assert_same(*(each[0].a(words) + each[1](words) for each in (model, resident)))
    assert places_of([model[0].a.table, model[1]]) == ["host"] * 2
    assert {each.nbytes for each in uploads} == {12288}
    assert "12,288 for slots" in repr(offloaded)


@pytest.mark.skipif(torch.__version__ < "2.8", reason="training needs PyTorch 2.8")
@pytest.mark.parametrize("count", [2, 9])
def test_gradients_pass_through_them_under_a_checkpoint(count):
    def run(model):
        hidden = start = x(count).requires_grad_()
        for each in model:
            hidden = torch.utils.checkpoint.checkpoint(each, hidden, use_reentrant=False)
        return torch.autograd.grad(hidden.sum(), start)

    model, resident, _ = twins(lambda: three(Stacked)().requires_grad_(False))
    with torch.enable_grad():
        assert_same([run(model), run(model)], [run(resident)] * 2)
