"""Offloaded models under `torch.compile`."""

import pytest

import streamcopy as sc
from support.libraries import library
from support.models import (
    DEVICE,
    Model,
    assert_same,
    linears,
    places_of,
    rows,
    tokens,
    torch,
    twins,
)

pytestmark = pytest.mark.usefixtures("without_gradients")


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("what", ["the model", "each layer", "a part of each layer"])
def test_it_works_under_compile(what, compress):
    def backend(graph, _):
        compiled.extend(each.target for each in graph.graph.nodes)
        return graph

    torch.compiler.reset()
    (model, resident, _), compiled = twins(lambda: Model(3, 96), compress=compress), []
    parts = {"the model": [model], "each layer": model.blocks}
    for each in parts.get(what) or [each.up for each in model.blocks]:
        each.compile(backend=backend)
    for seed in range(2):
        assert_same(model(tokens(seed)), resident(tokens(seed)))
    assert places_of(model.blocks) == ["stash" if compress else "host"] * 3
    assert "sigmoid" in compiled or what not in parts


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_compiled_layers_give_a_compiled_resident_models_bits(mode):
    torch.compiler.reset()
    model, resident, _ = twins(lambda: Model(3, 96), compress=True)
    for each in *model.blocks, *resident.blocks:
        each.up.compile(mode=mode)
    for seed in range(4):
        assert_same(model(tokens(seed)), resident(tokens(seed)))
    assert places_of(model.blocks) == ["stash"] * 3


def llama():
    transformers = library("transformers")
    sizes = {"hidden_size": 48, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=3, vocab_size=50)
    return transformers.LlamaModel(config)


MODELS = {
    "ours": (lambda: Model(3, 96), lambda m: m.blocks, lambda m: m(tokens())),
    "PyTorch's": (lambda: linears(3), lambda m: m, lambda m: m(rows())),
    "Llama": (llama, lambda m: m.layers, lambda m: m(tokens()[None], use_cache=False)[0]),
}


as_one_graph = pytest.mark.skipif(torch.__version__ < "2.11", reason="needs a later compiler")


@as_one_graph
@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("how", ["its method", "torch.compile"])
@pytest.mark.parametrize("name", MODELS)
def test_each_layer_compiles_as_one_graph(name, how, when):
    def backend(graph, inputs):
        graphs.append(graph)
        options = {"deterministic": True}  # Or timings choose the order of a reduction's sum.
        return torch._inductor.compile(graph, inputs, options) if DEVICE == "cuda" else graph

    def compile_layers(layers):
        for i, each in enumerate(layers):
            if how == "its method":
                each.compile(fullgraph=True, backend=backend)
            else:
                layers[i] = torch.compile(each, fullgraph=True, backend=backend)

    if (name, how) == ("PyTorch's", "its method"):
        pytest.skip("PyTorch compiles nothing of its own layers that way")
    torch.compiler.reset()
    (make, layers_of, run), graphs = MODELS[name], []
    model, resident, offloaded = twins(make, compress=True)
    if when == "before":
        offloaded.close()
    compile_layers(layers_of(model))
    if when == "before":
        offloaded = sc.torch.offload(model, compress=True)
    found, count = [run(model), run(model)], len(graphs)
    torch.compiler.reset()
    compile_layers(layers_of(resident))
    assert_same(found, [run(resident)] * 2)
    assert count == len(graphs) - count
    assert {*places_of(layers_of(model))} == {"stash"}
    offloaded.close()
    assert_same(run(model.to(DEVICE)), found[0])


@as_one_graph
def test_one_graph_for_the_whole_model_is_refused_with_the_way_out():
    torch.compiler.reset()
    model, resident, _ = twins(lambda: Model(3))
    with pytest.raises(Exception, match=r"call layer\.compile\(\) on each layer"):
        torch.compile(lambda x: model(x) + 1, fullgraph=True, backend="eager")(tokens())
    assert_same(model(tokens()), resident(tokens()))
