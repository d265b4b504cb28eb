import pytest
import torch


@pytest.fixture
def device():
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    return torch.device("cuda")


@pytest.fixture
def time_layers(benchmark, device):
    """Times `run(layer)` for each layer in one CUDA graph, as a step runs them. Each should have its own
    data, so that none is still in L2."""

    def time_layers(run, layers):
        for layer in range(layers):
            run(layer)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            for layer in range(layers):
                run(layer)
        benchmark.pedantic(lambda: (graph.replay(), torch.cuda.synchronize()), rounds=20, warmup_rounds=3)
        benchmark.extra_info["microseconds_per_layer"] = 1e6 * benchmark.stats["median"] / layers

    return time_layers
