"""Offloaded tensors keep the order of PyTorch's streams, which the simulator cannot show."""

import pytest

import streamcopy as sc
from support.basics import stalled_until_blocked
from support.models import WIDTH, assert_same, linears, nn, rows, settle, stalled, torch, twins

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.usefixtures("without_gradients"),
    pytest.mark.parametrize("compress", [False, True], ids=["raw", "compressed"]),
]


@pytest.fixture
def side():
    with torch.cuda.stream(made := torch.cuda.Stream()):
        linears(1).cuda()(rows())  # Its first product waits for the GPU.
    settle()
    return made


def in_a_block(side, layer, x):
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        return x @ layer.weight


def by_a_view(side, layer, x):
    weight = layer.weight.T
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        return x @ weight


def with_no_wait(side, layer, x):
    with side:
        return x @ layer.weight


@pytest.mark.parametrize("late", ["the side stream", "the upload stream"])
@pytest.mark.parametrize("launch", [in_a_block, by_a_view, with_no_wait])
def test_a_layer_may_leave_work_on_a_side_stream(launch, late, compress, side, upload_stream):
    class Layer(nn.Linear):
        def forward(self, found):
            return [*found, launch(side, self, x)]

    x = rows()
    model, resident, _ = twins(lambda: linears(5, Layer), compress=compress)
    settle()
    expected = resident([])
    settle()
    with stalled_until_blocked(side if late == "the side stream" else upload_stream):
        found = model([])
    torch.cuda.current_stream().wait_stream(side)
    assert_same(found, expected)


def test_a_write_on_a_side_stream_may_be_joined_just_before_its_layer(compress, side):
    model, resident, _ = twins(linears, compress=compress)
    x = rows()
    for each in model, resident:
        each[2].register_forward_pre_hook(lambda *_: torch.cuda.current_stream().wait_stream(side))
        each[2].weight.mul_(1)
        each(x)
    settle()
    with stalled_until_blocked(side):
        with torch.cuda.stream(side):
            for each in model, resident:
                each[2].weight.mul_(2)
        assert_same(model(x), resident(x))


class Counting(nn.Linear):
    def forward(self, x):
        self.weight.data.mul_(0.5)
        return super().forward(x)


READS = {
    "a kernel": lambda weight: weight + 0,
    "cpu": lambda weight: weight.cpu(),
    "to_host": lambda weight: sc.to_host(weight, like="torch"),
    "to_host_async": lambda weight: sc.to_host_async(weight).result(60),
    "read now": lambda weight: sc.to_device(weight, read="now", like="torch"),
    "a batch, read now": lambda weight: sc.to_device_batch([weight], read="now", like="torch")[0],
}


@pytest.mark.parametrize("which", ["the current stream", "the upload stream"])
@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_a_read_follows_the_layers_write(read, which, compress, upload_stream):
    model, resident, _ = twins(lambda: linears(3, Counting), compress=compress)
    x = rows()
    resident(x)
    read(resident[2].weight)
    settle()
    with stalled(which, upload_stream):
        model(x)
        found = read(model[2].weight)
    assert_same(found, resident[2].weight)


@pytest.mark.parametrize("source", ["cuda", "cpu"])
def test_a_write_follows_the_uploads_before_it(source, compress, upload_stream):
    model, resident, _ = twins(linears, compress=compress)
    x, new = rows(), torch.rand(WIDTH, WIDTH, device=source)
    model[0].weight.add_(0)
    expected = [resident(x), resident[0].weight.copy_(new), resident(x)][::2]
    settle()
    with stalled("the upload stream", upload_stream):
        found = [model(x), model[0].weight.copy_(new), model(x)][::2]
    assert_same(found, expected)


def test_a_pass_on_another_stream_waits_for_the_last_one(compress, side, upload_stream):
    model, resident, _ = twins(linears, compress=compress)
    inputs, expected = rows(), resident(rows())
    settle()
    with stalled("the current stream", upload_stream):
        first = model(inputs)
        with torch.cuda.stream(side):
            second = model(inputs)
    settle()
    assert_same([first, second], [expected] * 2)


def test_dropped_host_memory_is_not_reused_under_a_kernel(compress, side):
    model = linears(1, width=1024).cuda()
    expected = model[0].weight + 0
    sc.torch.sleep(model, compress=compress)
    with torch.cuda.stream(side):
        model[0].weight + 0
    settle()
    with stalled_until_blocked(side):
        with torch.cuda.stream(side):
            found = model[0].weight + 0
        del model
        sc.pinned_empty(expected.nbytes + 4096)[:] = 0
    settle()
    assert_same(found, expected)
