"""Token vectors that stay in device memory between the encoder and the engine."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch


class DeviceVectors:
    """The rows `start:end` of a float32 tensor [rows, dim]. NumPy functions read it through a copy on the host.

    A slice creates no tensor, because a torch view costs more than all other host work on a short passage.
    """

    __slots__ = ("_end", "_start", "_tensor")

    def __init__(self, tensor: torch.Tensor, start: int = 0, end: int | None = None) -> None:
        self._tensor, self._start, self._end = tensor, start, len(tensor) if end is None else end

    @property
    def tensor(self) -> torch.Tensor:
        return self._tensor[self._start : self._end]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self._tensor.shape[1]

    def __len__(self) -> int:
        return self._end - self._start

    def __getitem__(self, rows: slice | np.ndarray) -> "DeviceVectors":
        """`rows` is an array of indices, or a slice with a step of 1."""
        if isinstance(rows, slice):
            start, end, _ = rows.indices(self._end - self._start)
            return DeviceVectors(self._tensor, self._start + start, self._start + end)
        try:
            return DeviceVectors(self.tensor[torch.tensor(rows, device=self._tensor.device)])
        except torch.OutOfMemoryError:  # a copy to the host needs no device memory
            return DeviceVectors(self.tensor.cpu()[torch.tensor(rows, device="cpu")])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.tensor.to("cpu", copy=True).numpy(), dtype)

    @staticmethod
    def merge_adjacent(parts: Sequence["DeviceVectors"]) -> list[torch.Tensor]:
        """Return the rows of `parts` in order, with one view for each run of adjacent slices."""
        runs: list[DeviceVectors] = []
        for part in parts:
            if runs and runs[-1]._tensor is part._tensor and runs[-1]._end == part._start:
                runs[-1]._end = part._end
            else:
                runs.append(DeviceVectors(part._tensor, part._start, part._end))
        return [run.tensor for run in runs]


def upload_array(array: np.ndarray | DeviceVectors, device: torch.device) -> torch.Tensor:
    """Return `array` as a tensor on `device`. It must not be modified, because `DeviceVectors` are not copied."""
    if isinstance(array, DeviceVectors):
        return array.tensor.to(device)
    return torch.tensor(np.ascontiguousarray(array), device=device)


def synchronize_stream(device: torch.device) -> None:
    """Wait for this thread's current stream, so that any other stream may use the tensors that it has written."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
