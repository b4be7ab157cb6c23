"""Write a run as one ONNX graph, which needs neither torch nor this package to run."""
