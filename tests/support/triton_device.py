"""Where the Triton backends run in tests: on CUDA if there is one, and otherwise under the interpreter."""

import os

import pytest

pytest.importorskip("triton")

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if IS_INTERPRETED else "cuda"

requires_cuda = pytest.mark.skipif(IS_INTERPRETED, reason="needs a CUDA device")


def enable_triton(monkeypatch):
    """Select the Triton backends for DEVICE. The interpreter takes milliseconds per program, so it gets fewer."""
    if IS_INTERPRETED:
        for module in ("encoder.backends.selection", "engine.fallback"):
            monkeypatch.setattr(f"colbert_rag.{module}.supports_triton", lambda _: True)
        monkeypatch.setattr("colbert_rag.engine.cuda.backend._ASSIGN_BLOCK", 512)
        monkeypatch.setattr("colbert_rag.engine.cuda.backend._ACCUMULATE_BLOCK", 1 << 16)
        monkeypatch.setattr("colbert_rag.engine.cuda.search_graph._SCAN_BLOCK", (256, 16, 1))
        monkeypatch.setattr("colbert_rag.engine.cuda.searcher._MIN_CANDIDATES", 8)
        monkeypatch.setattr("colbert_rag.engine.cuda.searcher._CANDIDATES_PER_HIT", 4)


def record_calls(monkeypatch, owner, name):
    """Return a list that receives the positional arguments of each call of `owner.name`."""
    calls, function = [], getattr(owner, name)

    def call_and_record(*arguments):
        calls.append(arguments)
        return function(*arguments)

    monkeypatch.setattr(owner, name, call_and_record)
    return calls
