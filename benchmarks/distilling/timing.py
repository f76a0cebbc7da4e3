"""Timing models in torch and in ONNX Runtime, in turns, so that a change in the machine's speed affects all alike."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import onnxruntime
import torch
from transformers import AutoModel

BATCH_SIZE, ROUNDS = 16, 7


@torch.inference_mode()
def time_models(models: dict[str, tuple[str, str]]) -> dict[str, Any]:
    """For each model and its graph, give its size, and the median milliseconds per image in `torch` and `onnx`."""
    costs: dict[str, Any] = {}
    calls: dict[tuple[str, str], Callable[[], object]] = {}
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or it would slow the next model
    for name, (model, graph) in models.items():
        encoder, session = AutoModel.from_pretrained(model), onnxruntime.InferenceSession(graph, options)
        images = torch.randint(256, (BATCH_SIZE, *session.get_inputs()[0].shape[1:]), dtype=torch.uint8)
        calls[name, "torch"] = partial(encoder, images / 255)
        calls[name, "onnx"] = partial(session.run, ["embedding"], {"pixel_values": images.numpy()})
        costs[name] = {"parameters": encoder.num_parameters(), "image_size": images.shape[-1]}

    seconds = defaultdict(list)
    for _ in range(ROUNDS):
        for key, call in calls.items():
            call()  # to fill the caches
            started = time.perf_counter()
            call()
            seconds[key].append(time.perf_counter() - started)
    for (name, runtime), each in seconds.items():
        costs[name][runtime] = 1000 * statistics.median(each) / BATCH_SIZE
    return costs
