"""The checked-in kernels: their manifest, and linking them for each system."""

import os

import pytest
from eadnet_kernels.source_hash import hash_all_sources

from eadnet.model import validation
from eadnet.native import manifest
from eadnet.native.build import LIBRARIES, build_library
from eadnet.native.manifest import ENGINE, TRAINING
from eadnet.native.system import SYSTEMS
from eadnet.training.library import get_branch_kernel_name

MAGIC_NUMBERS = {"linux": b"\x7fELF", "darwin": b"\xcf\xfa\xed\xfe", "win32": b"MZ"}


def test_the_kernels_were_generated_from_the_current_source():
    assert hash_all_sources() == manifest.SOURCE_HASH, "Run `make kernels`."


def test_every_valid_architecture_has_kernels():
    for input_count, output_count in validation.CONCAT_CONV_WIDTHS:
        assert f"concat_conv_{input_count}_{output_count}" in ENGINE.kernels
        assert f"patches_{input_count}" in TRAINING.kernels
    for width in validation.BLOCK_WIDTHS:
        assert f"mix_{width}" in ENGINE.kernels
        assert get_branch_kernel_name(width // 8, dense=False, vertical=True) in TRAINING.kernels
    assert manifest.CONSTANTS["MAX_SOURCES"] == validation.MAX_SOURCES
    assert manifest.CONSTANTS["PANEL"] == validation.CHANNEL_MULTIPLE


@pytest.mark.parametrize("system", SYSTEMS, ids=lambda system: system.name)
def test_the_libraries_link_and_export_their_kernel_tables(tmp_path, system):
    if system.os == "win32" and not os.environ.get("EADNET_TEST_WINDOWS"):
        pytest.skip("Zig first builds the MinGW runtime, which is slow. Set EADNET_TEST_WINDOWS=1.")
    for library in LIBRARIES:
        path = build_library(library, system, tmp_path / system.get_library_name(library.name))
        content = path.read_bytes()
        assert content.startswith(MAGIC_NUMBERS[system.os])
        assert b"eadnet_cpu_supports" in content
        # Mach-O stores exported names in a prefix tree, and again in full in its symbol table.
        for variant in library.get_variants(system.machine):
            assert f"eadnet_{variant.name}".encode() in content
