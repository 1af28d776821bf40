"""Describes, links and loads the libraries of compiled kernels.

The package's build hook imports these modules, so they use only the standard library.
"""
