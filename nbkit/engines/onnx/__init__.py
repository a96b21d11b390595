"""The ONNX Runtime GenAI backend."""
