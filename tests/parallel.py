"""The pytest plugin with which `./install.sh --test` shares the tests among the cores."""

import os

import pytest
import torch

LONGEST_FILE = "test_without_gpu.py"


def is_worker(config):
    return hasattr(config, "workerinput")


@pytest.hookimpl(tryfirst=True)
def pytest_xdist_auto_num_workers(config):
    """None, which means one for each core; or 0 where workers would only get in the way."""
    wants_output = config.option.capture == "no"  # a worker's prints are lost
    timing = any("benchmarks" in argument for argument in config.args)
    return 0 if wants_output or timing or config.option.markexpr == "gpu" else None


def pytest_configure(config):
    if is_worker(config):
        torch.set_num_threads(1)
        os.environ["OMP_NUM_THREADS"] = "1"  # for the processes that tests start


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(config, items):
    # Among workers the longest file goes first, so that no core idles while it ends. Alone it goes last.
    items.sort(key=lambda item: item.path.name == LONGEST_FILE, reverse=is_worker(config))
    for item in items:
        # A file's tests share a worker, and so their fixtures. One worker takes every test of the GPU.
        group = "gpu" if item.get_closest_marker("gpu") else item.nodeid.partition("::")[0]
        item.add_marker(pytest.mark.xdist_group(group))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Hides the GPU from a worker's other tests: an engine that chose it would take most of its memory."""
    with pytest.MonkeyPatch.context() as patch:
        if is_worker(item.config) and torch.cuda.is_available() and not item.get_closest_marker("gpu"):
            patch.setenv("CUDA_VISIBLE_DEVICES", "")
        return (yield)
