import numpy as np
import pytest

from eadnet.engine.abi import OVERRUN
from eadnet.engine.graph import Binding
from eadnet.engine.library import Library, bind_arrays, load_engine_library
from eadnet.engine.plan import allocate_aligned
from eadnet.engine.runtime import Session, set_image_format
from eadnet.engine.variants import VARIANTS
from eadnet.native.build import link_library
from eadnet.native.manifest import ENGINE
from eadnet.native.system import System


@pytest.fixture(scope="session")
def get_library(tmp_path_factory):
    """A function that returns a library that can run a variant on this CPU.

    For a variant that this CPU lacks, it has the same arithmetic, packing and tiles, compiled for
    AVX2. test_instruction_sets.py tests the real machine code.
    """
    installed = load_engine_library()
    missing = [variant for variant in VARIANTS if variant not in installed.variants]
    path = tmp_path_factory.mktemp("stand_ins") / "libengine.so"
    other = Library(link_library(ENGINE, System.host(), "stand_ins", missing, path))
    return lambda variant: other if variant in missing else installed


@pytest.fixture(scope="session")
def run_engine(get_library):
    """A function that returns the coarse logits, the labels and the confidence."""

    def run(model, variant, image, working_hw=None, *, threads=2, strip=0, bgr=False):
        library, image_hw = get_library(variant), image.shape[:2]
        session = Session(library, model, variant, threads)
        args = session.make_args(image_hw, working_hw or image_hw, image_hw)
        args.bgr, args.strip_rows = bgr, strip
        arrays = {
            Binding.IMAGE: set_image_format(args, image, model.bands),
            Binding.LABELS: np.empty(image_hw, np.uint8),
            Binding.CONFIDENCE: np.empty(image_hw, np.float32),
        }
        if not strip:
            arrays[Binding.LOGITS] = session.allocate_logits(args)
        # Memory that the kernels read without having written it must not affect a result.
        byte_count = library.get_workspace_bytes(session.plan, bind_arrays(args, arrays))
        session._idle_workspaces.append(allocate_poisoned(byte_count))
        session.run(args, arrays)
        logits = None if strip else arrays[Binding.LOGITS][:, :-OVERRUN, : len(model.classes)]
        return logits, arrays[Binding.LABELS], arrays[Binding.CONFIDENCE]

    return run


def allocate_poisoned(byte_count):
    memory = allocate_aligned(byte_count)
    memory.fill(0xFF)  # This is NaN in every floating-point type.
    return memory
