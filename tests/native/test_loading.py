"""Detecting the system, loading the libraries, and limiting their instruction sets."""

import platform
import sys

import pytest

from eadnet.errors import EadnetError, OptionError
from eadnet.native import loader
from eadnet.native.manifest import ENGINE
from eadnet.native.system import System
from eadnet.training import library


@pytest.mark.parametrize(
    ("os", "machine", "compiler", "pointer_bits", "expected"),
    [
        ("win32", "AMD64", "[MSC v.1944 64 bit (AMD64)]", 64, "win32-x86_64"),
        ("win32", "ARM64", "[MSC v.1944 64 bit (AMD64)]", 64, "win32-x86_64"),
        ("win32", "ARM64", "[MSC v.1944 64 bit (ARM64)]", 64, None),
        ("darwin", "arm64", "[Clang 17.0.0]", 64, "darwin-aarch64"),
        ("linux", "aarch64", "[GCC 14.2.0]", 64, "linux-aarch64"),
        ("linux", "aarch64", "[GCC 14.2.0]", 32, None),
    ],
)
def test_the_host_is_that_of_the_process(
    monkeypatch, os, machine, compiler, pointer_bits, expected
):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", os)
        patch.setattr(sys, "version", f"3.14.0 {compiler}")
        patch.setattr(sys, "maxsize", 2 ** (pointer_bits - 1) - 1)
        patch.setattr(platform, "machine", lambda: machine)
        host = System.host()
    assert (host.name if host.is_supported else None) == expected


def test_a_library_linked_from_other_sources_is_refused(monkeypatch):
    path = loader.get_library_path(ENGINE, System.host())
    loader.load_shared_library(path)
    monkeypatch.setattr(loader, "compute_source_checksum", lambda: 0)
    with pytest.raises(EadnetError, match=r"out of date\. Run `python -m eadnet\.native\.build`"):
        loader.load_shared_library(path)


def test_the_isa_variable_limits_the_training_kernels(monkeypatch):
    baseline = library.list_instruction_sets()[-1]
    monkeypatch.setenv("EADNET_ISA", baseline)
    assert library.list_instruction_sets() == [baseline]
    monkeypatch.setenv("EADNET_ISA", "mmx")
    with pytest.raises(OptionError, match=f"EADNET_ISA is 'mmx', but this CPU has .*{baseline}"):
        library.list_instruction_sets()
