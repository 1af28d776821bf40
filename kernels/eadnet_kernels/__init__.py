"""Halide generators for eadnet's CPU kernels. `make kernels` writes native/generated with them.

This package never imports eadnet, and eadnet never imports it: they share only the manifest.
"""
