"""Models and measurements shared by the export benchmarks."""

import contextlib
import io
import logging
import statistics
import time
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import timm
import torch
import torchvision


def build(spec: str, size: int) -> torch.nn.Module:
    """`timm:NAME` or `torchvision:NAME`, with random weights and the statistics that they produce."""
    torch.manual_seed(0)
    library, name = spec.split(":")
    with silence():
        model = timm.create_model(name) if library == "timm" else torchvision.models.get_model(name)
    layers = [layer for layer in model.modules() if isinstance(layer, torch.nn.modules.batchnorm._BatchNorm)]
    with torch.no_grad():
        for layer in layers:
            layer.momentum = 1.0
            if layer.affine:  # Many families start some scales at zero, which would hide a wrong fold.
                layer.weight.uniform_(0.3, 1.0)
                layer.bias.normal_(0, 0.2)
        model.train()(torch.randn(4, 3, size, size))
        for layer in layers:  # Four samples leave some variances tiny, as training does not.
            layer.running_var += 0.1 * layer.running_var.mean()
    return model.eval()


def batchnorms_in(path) -> int:
    return sum(
        node.op_type == "BatchNormalization" for node in onnx.load(path, load_external_data=False).graph.node
    )


def session(path) -> onnxruntime.InferenceSession:
    """As it would be deployed, with all optimisations on; one thread keeps timings steady."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


def run(graph: onnxruntime.InferenceSession, images: np.ndarray) -> np.ndarray:
    return graph.run(None, {graph.get_inputs()[0].name: images})[0]


def latencies(paths: list[Path], images: np.ndarray, seconds: float) -> list[float]:
    """Median CPU times. Sessions of one file differ by a few percent, so each file gets several, in turn."""
    times = [[] for _ in paths]
    for first in range(len(paths)):
        order = [(first + offset) % len(paths) for offset in range(len(paths))]
        graphs = {index: session(paths[index]) for index in order}
        for graph in [*graphs.values()] * 2:
            run(graph, images)
        end, rounds = time.perf_counter() + seconds / len(paths), 0
        while rounds < 3 or time.perf_counter() < end:
            for index in order[:: (-1) ** rounds]:
                start = time.thread_time()
                run(graphs[index], images)
                times[index].append(time.thread_time() - start)
            rounds += 1
    return [statistics.median(each) for each in times]


@contextlib.contextmanager
def silence():
    logging.disable(logging.CRITICAL)
    with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore")
        yield
    logging.disable(logging.NOTSET)
