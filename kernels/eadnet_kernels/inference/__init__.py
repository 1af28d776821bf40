"""Inference kernels. Each computes one row of one tensor, and native/engine calls it for each row.

A generator's docstring lists the input rows that its op must read, in order, and its constants.
"""
