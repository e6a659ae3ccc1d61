"""What the encoder's and the engine's CUDA backends share. Importing a submodule imports torch.

Both backends also accept the device "cpu", where they run without graphs under Triton's interpreter.
"""

from importlib.util import find_spec


def supports_triton(device: str) -> bool:
    """Return whether Triton kernels can be tried on `device`. torch for Windows does not install Triton."""
    return device.startswith("cuda") and find_spec("triton") is not None
