"""Start ONNX Runtime. It needs no torch."""

import os
from pathlib import Path
from typing import Any


def start_session(graph: bytes | Path, threads: int) -> Any:
    """On the CPU, quietly, and with the runtime's telemetry off."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # It is read at import, and no call can undo that.
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    # Between photos the cores are needed for decoding, so idle threads must not spin.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
