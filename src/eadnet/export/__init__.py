"""Models for devices that have no Python: `export.onnx.export_onnx` and `export.c.export_c`."""
