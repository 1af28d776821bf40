"""The matrix product that implements every dense conv, and its register tile."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import halide as hl

from eadnet_kernels.abi import PANEL, EpilogueField, count_summed_groups
from eadnet_kernels.inference.arithmetic import TYPES, Index, decode_activation
from eadnet_kernels.inference.builder import InferenceBuilder, c, round_up, x
from eadnet_kernels.targets import AVX512, Variant

channel_tile, pixel_tile = hl.Var("channel_tile"), hl.Var("pixel_tile")
_lane, _vector, _tile = hl.Var("lane"), hl.Var("vector"), hl.Var("tile")

ARM_LOADED_GROUPS = 2
"""On Arm, int8 products load this many groups of a pixel into one register. More would spill."""

type Factors = Callable[[hl.Expr, hl.Expr, hl.Expr], tuple[hl.Expr, hl.Expr]]
"""Maps (index in a group, group, run) to an activation and its weight."""


@dataclass(frozen=True)
class Operand:
    """An input of a product: for each pixel, `run_count` runs of `depth` values.

    `read(k, member, run, x)` returns value `k + member` of a run, where `k` starts a load.
    """

    read: Callable[[hl.Expr, hl.Expr, hl.Expr, hl.Expr], hl.Expr]
    depth: Index
    run_count: int = 1


def make_operand(row: hl.ImageParam, depth: Index, stride: Index, offset: int = 0) -> Operand:
    """Return the operand of `depth` adjacent values from `row[x * stride + offset]` on."""
    return Operand(lambda k, member, run, x: row[x * stride + offset + k + member], depth)


class Gemm:
    """Defines `result[c, x] = bias + matrix @ concatenate(operands)`.

    One tile of `accumulators` stays in registers. The caller chooses the loop that computes it.

    The float32 table has the product's BIAS row, and the depthwise table has its `Epilogue`. For
    int8, the biases are int32 bits, and the SCALE row holds the int32 shift that `narrow` applies,
    or else the classifier's float32 scales.
    """

    def __init__(
        self,
        builder: InferenceBuilder,
        operands: Sequence[Operand],
        output_count: Index,
        output_multiple: int | None = None,
    ) -> None:
        """A tile has at most `output_multiple` channels, which defaults to `output_count`."""
        builder.has_matrix_product = True
        self._builder = builder
        self._register_stages: list[hl.Func] = []
        self.bias = self._read_table(c)
        self._scale_index = int(EpilogueField.SCALE) * output_count
        output_count = output_multiple or output_count
        self._lanes = min(builder.lanes, output_count)
        self._panel = min(PANEL, output_count)
        depth = operands[0].depth
        # A block's dense branch has narrow, contiguous rows, so vectors can span pixels.
        self._is_branch = isinstance(depth, int) and depth == output_count <= PANEL
        shape = _choose_tile_shape(builder, output_count, self._is_branch)
        self.tile_channels, self.tile_pixels = shape
        self.padded_width = round_up(builder.width, self.tile_pixels)

        # The tile is a separate dimension, so that a weight's index in its panel is a constant.
        initials = hl.Func("initials")
        self.accumulators, self.result = hl.Func("tiles"), hl.Func("result")
        initials[c, x] = self.bias
        self.accumulators[c, x, _tile] = initials[_tile * self.tile_channels + c, x]
        self._accumulate_operands(operands)
        self.result[c, x] = self.accumulators[c % self.tile_channels, x, c // self.tile_channels]

        self.accumulators.store_in(hl.MemoryType.Register).bound(c, 0, self.tile_channels)
        self.accumulators.bound_extent(x, self.tile_pixels).bound_extent(_tile, 1)
        self._unroll_pixels(self.accumulators.vectorize(c, self._lanes).unroll(c), x)

    def narrow(self, accumulator: hl.Expr | None = None) -> hl.Expr:
        """Convert `accumulator`, by default `result[c, x]`, to the depthwise type."""
        value = hl.Expr(self.result[c, x]) if accumulator is None else accumulator
        if not self._builder.variant.quantized:
            return value
        shift = hl.u32(self._read_table(self._scale_index)) & 15
        value = self._deinterleave(value >> shift)
        # The planner's shift makes every value fit, so use whichever cast is cheaper.
        isa = self._builder.variant.isa
        has_cheap_pack = isa.machine == "x86_64" and isa.lanes < AVX512.lanes
        return hl.i16_sat(value) if has_cheap_pack else hl.i16(value)

    def get_logit(self) -> hl.Expr:
        """Return `result[c, x]` as a float32."""
        if not self._builder.variant.quantized:
            return hl.Expr(self.result[c, x])
        return hl.f32(self.result[c, x]) * self._builder.table[self._scale_index + c]

    def schedule_output(self, output: hl.Func) -> None:
        """Tile `output[c, x]`, and compute the accumulators for each tile."""
        pixel, shape = hl.Var("pixel"), (self.tile_channels, self.tile_pixels)
        output.tile(c, x, channel_tile, pixel_tile, _lane, pixel, *shape, hl.TailStrategy.RoundUp)
        self.vectorize_channels(output, _lane)
        lanes = self._builder.lanes * 4 // TYPES[self._builder.variant.depthwise].bytes()
        if self._is_branch and self.tile_channels < lanes:
            output.vectorize(pixel, lanes // self.tile_channels)
        output.unroll(pixel)
        self.accumulators.compute_at(output, channel_tile)

    def vectorize_channels(self, output: hl.Func, channel: hl.Var) -> hl.Func:
        """Schedule the loop over a tile's channels in `output`, which reads the product."""
        for stage in self._register_stages:
            stage.compute_at(output, channel)
        lanes = min(self.tile_channels, self._builder.depthwise_lanes)
        return output.vectorize(channel, lanes).unroll(channel)

    def _read_table(self, index: Index) -> hl.Expr:
        word = self._builder.table[index]
        return hl.reinterpret(hl.Int(32), word) if self._builder.variant.quantized else word

    def _deinterleave(self, value: hl.Expr) -> hl.Expr:
        """Restore the channels' order. LLVM cancels this against a pack instruction's order."""
        if not self._builder.variant.interleaved or self._panel < PANEL:
            return value
        values, panels, panel = hl.Func("values"), hl.Func("panels"), hl.Var("panel")
        values[c, x] = value
        panels[_lane, panel, x] = values[panel * PANEL + _lane, x]
        panels.store_in(hl.MemoryType.Register).bound(_lane, 0, PANEL)
        self._register_stages.append(panels.vectorize(_lane).unroll(panel).unroll(x))
        size = PANEL // 4
        lane = c // size % 2 * 2 * size + c // (2 * size) % 2 * size + c % size
        return hl.Expr(panels[lane, c // PANEL, x])

    def _accumulate_operands(self, operands: Sequence[Operand]) -> None:
        variant = self._builder.variant
        depths = [round_up(operand.depth, variant.group) for operand in operands]
        lengths = [depth * each.run_count for depth, each in zip(depths, operands, strict=True)]
        panel_index = _tile * (self.tile_channels // self._panel) + c // self._panel
        offset = panel_index * sum(lengths)
        for operand, depth, length in zip(operands, depths, lengths, strict=True):
            # A depth that is not a constant is a multiple of PANEL.
            is_aligned = not isinstance(depth, int) or depth % get_load_size(variant) == 0
            get_factors = self._make_factors(operand, offset, depth)
            if variant.pairwise:
                self._accumulate_pairs(get_factors, depth, operand.run_count)
            elif _multiplies_by_element(variant) and is_aligned:
                self._accumulate_by_element(operand, get_factors, depth)
            else:
                self._accumulate_groups(get_factors, depth, operand.run_count)
            offset = offset + length

    def _make_factors(self, operand: Operand, offset: hl.Expr, depth: Index) -> Factors:
        size, panel = self._builder.variant.group, self._panel

        def get_factors(member: hl.Expr, group: hl.Expr, run: hl.Expr) -> tuple[hl.Expr, hl.Expr]:
            index = (offset + run * depth + group * size) * panel + (c % panel) * size + member
            return operand.read(group * size, member, run, x), self._builder.matrix[index]

        return get_factors

    def _accumulate_groups(self, get_factors: Factors, depth: Index, run_count: int) -> None:
        size = self._builder.variant.group
        k = hl.RDom([(0, size), (0, depth // size), (0, run_count)])
        self.accumulators[c, x, _tile] += _multiply_widening(*get_factors(k.x, k.y, k.z))
        self._schedule_update(k, size)

    def _accumulate_by_element(self, operand: Operand, get_factors: Factors, depth: Index) -> None:
        """Load several groups of each pixel at once. Arm can multiply by one lane of a register.

        That replaces a broadcast load for each group, which would occupy a vector pipeline.
        """
        size, load_size = self._builder.variant.group, get_load_size(self._builder.variant)
        index, load, run = hl.Var("index"), hl.Var("load"), hl.Var("run")
        loaded = hl.Func("loaded")
        loaded[index, x, load, run] = operand.read(load * load_size, index, run, x)
        extents = size, depth // load_size, operand.run_count, ARM_LOADED_GROUPS
        k = hl.RDom([(0, extent) for extent in extents])
        _, weight = get_factors(k.x, k.y * ARM_LOADED_GROUPS + k.w, k.z)
        activation = loaded[k.w * size + k.x, x, k.y, k.z]
        self.accumulators[c, x, _tile] += _multiply_widening(activation, weight)

        self._schedule_update(k, size).reorder(k.w, k.y, k.z).unroll(k.w)
        loaded.compute_at(self.accumulators, k.y).store_in(hl.MemoryType.Register)
        loaded.vectorize(index).unroll(x)

    def _accumulate_pairs(self, get_factors: Factors, depth: Index, run_count: int) -> None:
        """Multiply bytes into 16-bit sums of pairs, and add several of those before widening."""
        half, group, run = hl.Var("half"), hl.Var("group"), hl.Var("run")
        member, pairs = hl.RDom([(0, 2)]), hl.Func("pairs")
        site = half, c, x, _tile, group, run
        pairs[site] = hl.i16(0)
        activation, weight = get_factors(2 * half + member.x, group, run)
        pairs[site] = hl.saturating_add(pairs[site], hl.i16(activation) * hl.i16(weight))

        count = count_summed_groups(depth if isinstance(depth, int) else PANEL)
        k = hl.RDom([(0, 2), (0, depth // (4 * count)), (0, run_count)])
        terms = [pairs[k.x, c, x, _tile, k.y * count + index, k.z] for index in range(count)]
        self.accumulators[c, x, _tile] += hl.i32(sum(terms[1:], terms[0]))
        update = self._schedule_update(k, 2)
        if self.tile_channels > PANEL or not isinstance(depth, int):
            # Finish each pixel first, or else LLVM would share the weights' loads, and spill.
            update.reorder(k.x, _lane, _vector, k.y, k.z, x)

        pairs.compute_at(self.accumulators, _vector).store_in(hl.MemoryType.Register)
        pairs.vectorize(half).vectorize(c).unroll(group)
        update = pairs.update().atomic(override_associativity_test=True)
        update.vectorize(member.x).vectorize(half).vectorize(c).unroll(group)

    def _schedule_update(self, k: hl.RDom, summed_lanes: int) -> hl.Stage:
        update = self.accumulators.update(self.accumulators.num_update_definitions() - 1)
        update.split(c, _vector, _lane, self._lanes).reorder(k.x, _lane, _vector, x, k.y, k.z)
        self._unroll_pixels(update.vectorize(_lane).unroll(_vector), x)
        if summed_lanes > 1:
            update.atomic().vectorize(k.x)  # This selects the dot-product instruction.
        return update

    def _unroll_pixels(self, stage: hl.Func | hl.Stage, pixel: hl.Var) -> None:
        """If one pixel's outputs do not fill a vector, vectorize over adjacent pixels too."""
        if self._lanes < self._builder.lanes:
            stage.vectorize(pixel, self._builder.lanes // self._lanes)
        stage.unroll(pixel)


def _choose_tile_shape(
    builder: InferenceBuilder, output_count: int, is_branch: bool
) -> tuple[int, int]:
    """Return the (channels, pixels) of a tile of accumulators."""
    if builder.variant.pairwise:
        # Keeping four groups of weights for several pixels would spill, so load them from L1.
        if output_count <= PANEL:
            vector_count = 12 if is_branch and builder.lanes == 8 else 8  # Measured on Zen 3.
            return output_count, vector_count * builder.lanes // output_count
        if builder.lanes == 4:  # With more than one panel, Halide gathers the weights bytewise.
            return PANEL, 1
        return min(output_count, 64), 2  # Two pixels' epilogues hide each other's latency.
    # Accumulators get three quarters of the registers. The rest hold weights and one broadcast.
    registers = builder.variant.isa.registers
    channels = min(output_count, max(PANEL, builder.lanes * registers // 8))
    vector_count = round_up(channels, builder.lanes) // builder.lanes
    if _multiplies_by_element(builder.variant):  # Each pixel also needs a register of activations.
        return channels, (registers - vector_count - 1) // (vector_count + 1)
    return channels, min(12, registers * 3 // 4 // vector_count)


def get_load_size(variant: Variant) -> int:
    """Return how many adjacent values of an operand are read at a time."""
    return variant.group * (ARM_LOADED_GROUPS if _multiplies_by_element(variant) else 1)


def _multiplies_by_element(variant: Variant) -> bool:
    return variant.quantized and variant.isa.machine == "aarch64"


def _multiply_widening(activation: hl.Expr, weight: hl.Expr) -> hl.Expr:
    """Multiply, in the forms that Halide matches to dot-product instructions."""
    if weight.type() == TYPES["uint16"]:
        left, right = (hl.f32(hl.reinterpret(hl.BFloat(16), bits)) for bits in (activation, weight))
        return left * right
    if weight.type() == TYPES["int8"]:
        return hl.i32(hl.i16(activation) * hl.i16(weight))
    if weight.type() == TYPES["int16"]:
        return hl.i32(activation) * hl.i32(weight)
    return decode_activation(activation) * weight
