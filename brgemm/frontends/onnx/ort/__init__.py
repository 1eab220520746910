"""What is left to ONNX Runtime: cuts, their sessions, and its options."""
