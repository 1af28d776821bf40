import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from eadnet.engine.abi import DEPTHWISE_SHIFT, EpilogueField, count_summed_groups
from eadnet.engine.graph import QuantizationParams
from eadnet.engine.packing import Addend, compute_quantization, pack_gemm
from eadnet.engine.variants import VARIANTS
from eadnet.model.folding import Conv

PAIRWISE_VARIANT = next(variant for variant in VARIANTS if variant.name == "avx2_int8")
SSE41_VARIANT = next(variant for variant in VARIANTS if variant.name == "sse41_int8")


@pytest.mark.parametrize("side", [1, 3])
@given(st.integers(0, 999), st.sampled_from([8, 12, 16, 64]), st.sampled_from([0, 0.5, 10, -10]))
def test_16_bit_sums_cannot_overflow(side, seed, depth, mean):
    conv = Conv(np.random.default_rng(seed).normal(mean, 1, (16, depth, side, side)), np.zeros(16))
    source = QuantizationParams.identity(depth)
    matrix = pack_gemm(PAIRWISE_VARIANT, conv, source, 16, run_count=side).matrix
    sums = matrix.astype(int).reshape(-1, count_summed_groups(side * depth), 16, 2, 2)
    largest = max(np.maximum(sign * sums, 0).sum((1, 4)).max() for sign in (1, -1))
    assert 115 <= largest <= (2**15 - 1) // 255


@given(st.integers(0, 999))
def test_rounded_taps_of_a_zero_sum_filter_sum_to_zero(seed):
    weight = np.random.default_rng(seed).normal(0, 1, (16, 4, 3, 3))
    conv = Conv(weight - weight.mean((2, 3), keepdims=True), np.zeros(16))
    matrix = pack_gemm(
        PAIRWISE_VARIANT, conv, QuantizationParams.identity(4), 16, run_count=3
    ).matrix
    assert matrix.any() and not matrix.reshape(9, 16, 4).sum(0).any()


@given(st.integers(0, 999), st.sampled_from([16, 128, 1536]), st.sampled_from([0, 1, 1e3, 1e9]))
def test_shifted_accumulators_fit_in_16_bits_with_the_addend(seed, depth, magnitude):
    rng = np.random.default_rng(seed)
    weight = rng.normal(rng.normal(), 1, (16, depth, 1, 1)) * rng.choice(
        [0, 1e-3, 1], (16, 1, 1, 1)
    )
    source = QuantizationParams(rng.random(depth), rng.integers(0, 256, depth).astype(float))
    addend = Addend(QuantizationParams(rng.random(16) * magnitude, np.full(16, 200.0)))
    conv = Conv(weight, rng.normal(0, 255 * magnitude, 16))
    matrix, table, values = pack_gemm(SSE41_VARIANT, conv, source, 16, addend=addend)

    bias, shift = table.view(np.int32)[[EpilogueField.BIAS, EpilogueField.SCALE]]
    addend_multiplier = values.fields[EpilogueField.ADDEND_SCALE]
    extremes = [
        255 * limit(matrix.astype(int), 0).sum((0, 1, 3)) for limit in (np.minimum, np.maximum)
    ]
    assert abs(addend_multiplier).max() < 1
    for largest_addend in 0, (255 << DEPTHWISE_SHIFT) * addend_multiplier:
        assert abs(((bias + extremes) >> shift) + largest_addend).max() < 2**15


@given(st.floats(-1e3, 1e3, width=32), st.floats(0, 1e3, width=32))
def test_quantization_covers_its_range_and_zero(low, span):
    scale, zero_point = compute_quantization(np.array([[low], [low + span]], np.float32))
    assert zero_point in range(256)
    assert -0.51 <= low / scale + zero_point <= (low + span) / scale + zero_point <= 255.51
