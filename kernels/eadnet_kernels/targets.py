"""The systems, instruction sets and number formats that kernels are compiled for."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class System:
    """An operating system, as in `sys.platform`, and a CPU architecture."""

    os: str
    machine: str
    halide_target: str

    @property
    def name(self) -> str:
        return f"{self.os}-{self.machine}"


LINUX_X86_64 = System("linux", "x86_64", "x86-64-linux")
SYSTEMS = (
    LINUX_X86_64,
    System("linux", "aarch64", "arm-64-linux"),
    System("darwin", "x86_64", "x86-64-osx"),
    System("darwin", "aarch64", "arm-64-osx"),
    System("win32", "x86_64", "x86-64-windows"),
)


@dataclass(frozen=True)
class InstructionSet:
    """A set of CPU extensions.

    Attributes:
        name: The name that `eadnet_cpu_supports` in native/cpu.c accepts.
        features: The Halide target features that the kernels may use.
        lanes: The number of float32 values in a vector.
        registers: The number of vector registers.
    """

    name: str
    machine: str
    features: tuple[str, ...]
    lanes: int
    registers: int


_AVX2_FEATURES = ("sse41", "avx", "f16c", "fma", "avx2")
_AVX512_FEATURES = (*_AVX2_FEATURES, "avx512", "avx512_skylake")
# Halide has no feature for the dot products alone, so cpu.c tests for all that these two imply.
_AVX512_DOT_FEATURES = (*_AVX512_FEATURES, "avx512_cannonlake", "avx512_zen4")

SSE2 = InstructionSet("sse2", "x86_64", (), 4, 16)
SSE41 = InstructionSet("sse41", "x86_64", ("sse41",), 4, 16)
AVX2 = InstructionSet("avx2", "x86_64", _AVX2_FEATURES, 8, 16)
AVX_VNNI = InstructionSet("avxvnni", "x86_64", (*_AVX2_FEATURES, "avxvnni"), 8, 16)
AVX512 = InstructionSet("avx512", "x86_64", _AVX512_FEATURES, 16, 32)
AVX512_VNNI = InstructionSet("avx512_vnni", "x86_64", _AVX512_DOT_FEATURES, 16, 32)
AVX512_BF16 = InstructionSet("avx512_bf16", "x86_64", _AVX512_DOT_FEATURES, 16, 32)
NEON = InstructionSet("neon", "aarch64", (), 4, 32)
NEON_DOT = InstructionSet("neon_dot", "aarch64", ("arm_dot_prod",), 4, 32)


@dataclass(frozen=True)
class Variant:
    """An instruction set and a number format.

    Every int8 variant computes with activations from 0 to 255 and weights from -127 to 127,
    whatever types store them, and gives identical results.

    Attributes:
        activation: The NumPy name of the activations' type. "uint16" holds bfloat16 bits.
        weight: The NumPy name of the dense weights' type.
        group: The number of products that one instruction sums into a 32-bit lane.
        pairwise: Whether products are first summed in 16 bits, for lack of a dot product.
        emulated: Whether the format only saves memory, and the arithmetic is float32.
    """

    isa: InstructionSet
    precision: str = "float32"
    activation: str = "float32"
    weight: str = "float32"
    group: int = 1
    pairwise: bool = False
    emulated: bool = False

    @property
    def name(self) -> str:
        return f"{self.isa.name}_{self.precision}"

    @property
    def quantized(self) -> bool:
        return self.precision == "int8"

    @property
    def interleaved(self) -> bool:
        """Whether the second and third quarters of each panel's outputs are swapped.

        A 256-bit pack instruction swaps them back, which would otherwise take a slow permutation.
        """
        return self.quantized and self.isa.lanes == AVX2.lanes

    @property
    def depthwise(self) -> str:
        """The type of depthwise weights, and of the values in a block's branches."""
        return "int16" if self.quantized else "float32"


INFERENCE_VARIANTS = (
    Variant(AVX512_VNNI, "int8", "uint8", "int8", group=4),
    Variant(AVX_VNNI, "int8", "uint8", "int8", group=4),
    Variant(AVX2, "int8", "uint8", "int8", group=4, pairwise=True),
    Variant(SSE41, "int8", "uint8", "int8", group=4, pairwise=True),
    Variant(SSE2, "int8", "int16", "int16", group=2),
    Variant(AVX512_BF16, "bfloat16", "uint16", "uint16", group=2),
    Variant(AVX512),
    Variant(AVX2),
    Variant(AVX2, "bfloat16", "uint16", "float32", emulated=True),
    Variant(SSE2),
    # Arm's dot product needs two signed operands, so activations are stored minus 128.
    Variant(NEON_DOT, "int8", "int8", "int8", group=4),
    Variant(NEON, "int8", "int16", "int16"),
    Variant(NEON),
)
"""Fastest first."""

TRAINING_VARIANTS = (Variant(AVX512), Variant(AVX2), Variant(SSE2), Variant(NEON))
"""Fastest first."""

STAND_IN_VARIANTS = tuple(
    replace(variant, isa=replace(variant.isa, features=AVX2.features))
    for variant in INFERENCE_VARIANTS
    if variant.isa not in (AVX2, SSE41, SSE2)
)
"""For tests: each other variant's arithmetic, packing and tiles, in AVX2 instructions."""
