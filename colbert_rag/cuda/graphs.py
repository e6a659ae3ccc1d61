"""CUDA graph capture and replay, with asynchronous transfers."""

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch

GraphFunction = Callable[[torch.Tensor], torch.Tensor]

_MAX_GRAPHS = 256  # a model has 16 buckets. At this count, all graphs are discarded and captured again on demand
_capture_lock = threading.Lock()  # torch supports one capture at a time in a process


def round_up_to_bucket(count: int, step: int) -> int:
    """Return the smallest `step` * (1, 2, 3, 4, 6, 8, 12, 16, ...) that is at least `count`."""
    step *= 1 << max(0, ((count - 1) // step).bit_length() - 2)
    return max(1, -(-count // step)) * step


@dataclass
class _Graph:
    graph: torch.cuda.CUDAGraph
    inputs: torch.Tensor
    output: torch.Tensor


@dataclass
class _RoundTrip(_Graph):
    """A graph that includes its own transfers. `inputs` and `output` are pinned, and these arrays are their views."""

    input_array: np.ndarray
    output_array: np.ndarray
    event: torch.cuda.Event
    is_busy: bool = False


class GraphRunner:
    """Runs functions of one tensor as CUDA graphs, on its own stream, from any thread.

    The first call with a `key` captures a graph, so the key must determine every shape and constant. The graphs never
    run concurrently, so they share one memory pool.
    """

    def __init__(self, device: torch.device, high_priority: bool) -> None:
        self.device, self._is_cuda = device, device.type == "cuda"
        self._lock = threading.Lock()
        self._graphs: dict[Hashable, Any] = {}
        self._stream_context: AbstractContextManager[None] = nullcontext()
        if self._is_cuda:
            self._stream = torch.cuda.Stream(device, priority=-high_priority)
            self._stream_context = torch.cuda.stream(self._stream)
            # Freeing a pinned tensor records an event on `_stream` from any thread, which a capture would swallow.
            self._capture_stream = torch.cuda.Stream(device, priority=-high_priority)

    @contextmanager
    def use_stream(self) -> Iterator[None]:
        """Hold the stream, for `replay_graph` and `start_download`. Waiting for their results needs no lock."""
        with self._lock, torch.inference_mode(), self._stream_context:
            yield

    def allocate_pinned(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Return uninitialized host memory for asynchronous transfers."""
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=self._is_cuda)

    def replay_graph(self, key: Hashable, function: GraphFunction, inputs: torch.Tensor) -> torch.Tensor:
        """Enqueue `function` on a device copy of the pinned `inputs`. The result is valid until the next replay."""
        if not self._is_cuda:
            return function(inputs)
        if (graph := self._graphs.get(key)) is None:
            graph = self._graphs[key] = self._capture_graph(function, inputs.to(self.device))
        graph.inputs.copy_(inputs, non_blocking=True)
        graph.graph.replay()
        return graph.output

    def start_download(self, tensor: torch.Tensor) -> Callable[[], np.ndarray]:
        """Enqueue a copy to pinned memory. Return a function that waits for it, and for all earlier work."""
        output = self.allocate_pinned(tensor.shape, tensor.dtype).copy_(tensor, non_blocking=True)
        if not self._is_cuda:
            return output.numpy
        event = self._stream.record_event()

        def wait_for_download() -> np.ndarray:
            event.synchronize()
            return output.numpy()

        return wait_for_download

    def launch_round_trip(
        self, key: Hashable, function: GraphFunction, write_inputs: Callable[[np.ndarray], None], sizes: tuple[int, int]
    ) -> Callable[[], np.ndarray]:
        """Enqueue an upload, `function` and a download as one graph, which saves most of the host's overhead.

        Args:
            write_inputs: Fills the flat int64 input.
            sizes: The lengths of the input and of the flat int64 output.

        Returns:
            A function that waits for the output. Until it is called, launches with this `key` use another graph.
        """
        if not self._is_cuda:
            write_inputs(words := np.empty(sizes[0], np.int64))
            with self._lock:  # the interpreter is not thread-safe
                return function(torch.from_numpy(words)).numpy
        with self._lock, self._stream_context:
            slot = 0
            while (graph := self._graphs.get((key, slot))) and graph.is_busy:
                slot += 1
            if graph:
                write_inputs(graph.input_array)
            else:
                graph = self._graphs[key, slot] = self._capture_round_trip(function, write_inputs, sizes)
            graph.graph.replay()
            graph.event.record(self._stream)
            graph.is_busy = True

        def wait_for_output() -> np.ndarray:
            graph.event.synchronize()
            output, graph.is_busy = graph.output_array.copy(), False
            return output

        return wait_for_output

    def synchronize(self) -> None:
        """Wait for all enqueued work."""
        if self._is_cuda:
            self._stream.synchronize()

    def _capture_round_trip(
        self, function: GraphFunction, write_inputs: Callable[[np.ndarray], None], sizes: tuple[int, int]
    ) -> _RoundTrip:
        inputs, output = (self.allocate_pinned((size,), torch.int64) for size in sizes)
        write_inputs(inputs.numpy())

        def run_with_transfers(pinned: torch.Tensor) -> torch.Tensor:
            return output.copy_(function(pinned.to(self.device, non_blocking=True)), non_blocking=True)

        graph = self._capture_graph(run_with_transfers, inputs).graph
        return _RoundTrip(graph, inputs, output, inputs.numpy(), output.numpy(), torch.cuda.Event())

    def _capture_graph(self, function: GraphFunction, inputs: torch.Tensor) -> _Graph:
        self.synchronize()
        with _capture_lock, torch.cuda.stream(self._capture_stream), torch.autocast("cuda", enabled=False):
            if len(self._graphs) >= _MAX_GRAPHS:
                self._discard_graphs()
            try:
                function(inputs)  # compiles the kernels and allocates cuBLAS's workspace
            finally:
                self._capture_stream.synchronize()
            graph, pool = torch.cuda.CUDAGraph(), next((other.graph.pool() for other in self._graphs.values()), None)
            # Not torch.cuda.graph, which also synchronizes the device and empties the allocator's cache. The first
            # capture creates the random generator's state, which later ones could not update if it were an inference
            # tensor.
            with torch.inference_mode(False):
                graph.capture_begin(pool, capture_error_mode="relaxed")
            try:
                try:
                    output = function(inputs)
                finally:
                    graph.capture_end()
            except BaseException:
                self._discard_graphs()  # destroying the failed graph can free the cuBLAS workspace that they share
                raise
        return _Graph(graph, inputs, output)

    def _discard_graphs(self) -> None:
        """A graph that a thread still waits for is kept, because none may be destroyed during a later capture."""
        self._graphs = {
            key: graph for key, graph in self._graphs.items() if isinstance(graph, _RoundTrip) and graph.is_busy
        }


@cache
def get_runner(device: torch.device, high_priority: bool = False) -> GraphRunner:
    """Return the process's runner. There is one for each priority, because torch has only 32 streams of each."""
    return GraphRunner(device, high_priority)
