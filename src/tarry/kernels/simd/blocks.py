"""Products with blocks of COLUMNS outputs: int8 weights, and attention's keys and values.

Each output has a lane of its own, and adds up its inputs in order. So a token's result has the same bits in a tile of
any shape, whether the block was packed or is streamed, and whichever other tokens are there.
"""

from collections.abc import Callable, Iterator
from functools import partial

from tarry.kernels.formats import COLUMNS, INPUT_GROUP, LINE, PANEL, STEP_BYTES, TILE_TOKENS
from tarry.kernels.simd.builder import FLOAT, INT32, Builder, Prefetcher, Value, Variable
from tarry.kernels.simd.packing import Matrix, Panel, group_scales, int8_step
from tarry.kernels.simd.tiles import Dot, Tokens, dot_floats, dot_integers


class Tile:
    """The sums of a few tokens, for a few vectors of outputs from `column` on."""

    def __init__(self, b: Builder, inputs: list[Value], outs: list[Value], column: Value, vectors: int) -> None:
        self.b, self.inputs, self.outs, self.column = b, inputs, [out + 4 * column for out in outs], column
        self.offsets = [4 * b.isa.lanes * number for number in range(vectors)]
        self.sums: list[list[Variable]] = []

    def start(self, values: list[Value]) -> None:
        """Starts all the sums of each token at one value."""
        self.sums = [[Variable(value) for _ in self.offsets] for value in values]

    def step(self, dot: Dot, weights: list[Value], input_offset: Value) -> None:
        for sums, address in zip(self.sums, self.inputs, strict=True):
            x = self.b.load(sums[0].type.element, address, input_offset).broadcast(self.b.isa.lanes)
            for total, some_weights in zip(sums, weights, strict=True):
                total.set(dot(self.b, total.get(), some_weights, x))

    def load(self, packed: Value, step: Value) -> list[Value]:
        address = packed + 4 * self.column + step * STEP_BYTES
        return [self.b.load(self.b.floats, address, offset) for offset in self.offsets]

    def clear_outputs(self) -> None:
        for out in self.outs:
            for offset in self.offsets:
                self.b.store(self.b.constant(self.b.floats, 0), out, offset)


def _tiles(b: Builder, tokens: Tokens, columns: Value, has_rest: bool) -> Iterator[Tile]:
    """Covers the tokens and the columns. With `has_rest`, the columns need not be a whole block."""
    lanes = b.isa.lanes
    for inputs, outs in tokens.tiles(b):
        # The sums, the weights, an input and a product must all fit in registers. One token's weights need none.
        fitting = [n for n in (2, 4, 8) if len(inputs) == 1 or n * (len(inputs) + 1) + 2 <= b.isa.registers]
        vectors = min(fitting[-1], COLUMNS // lanes)
        whole = columns - columns % (lanes * vectors)
        with b.loop(0, whole, lanes * vectors) as column:
            yield Tile(b, inputs, outs, column, vectors)
        if has_rest:
            with b.loop(whole, columns, lanes) as column:
                yield Tile(b, inputs, outs, column, 1)


def multiply_packed(b: Builder, steps: Matrix, tokens: Tokens, prefetcher: Prefetcher) -> None:
    """The product with float32 that has one row for each input. It writes whole vectors."""
    for tile in _tiles(b, tokens, steps.columns, has_rest=True):
        tile.start([b.constant(b.floats, 0)] * len(tile.outs))
        with b.loop(0, steps.rows) as step:
            prefetcher.advance(LINE if len(tile.outs) == TILE_TOKENS else 4 * b.isa.lanes * len(tile.offsets))
            row = steps.address + 4 * tile.column + step * steps.stride
            if len(tile.offsets) == 1:
                weights = [b.load_first(steps.columns - tile.column, row)]
            else:
                weights = [b.load(b.floats, row, offset) for offset in tile.offsets]
            tile.step(dot_floats, weights, 4 * step)
        for sums, out in zip(tile.sums, tile.outs, strict=True):
            for total, offset in zip(sums, tile.offsets, strict=True):
                b.store(total.get(), out, offset)


def multiply_int8(b: Builder, packed: Value, depth: Value, adds: Value, tokens: Tokens, prefetcher: Prefetcher) -> None:
    """The product with a packed block of int8. If `adds` is positive, it is added to the outputs.

    The prefetcher counts one line for each step of each tile.
    """
    steps = b.isa.steps_per_group

    def weights(tile: Tile, first: Value, step: Value) -> list[Value]:
        prefetcher.advance(LINE)
        return tile.load(packed, first + step)

    for tile in _tiles(b, tokens, depth.like(COLUMNS), has_rest=False):
        with b.when(adds.equals(0)):
            tile.clear_outputs()
        with b.loop(0, depth // INPUT_GROUP) as group:
            first = group * (steps + 1)
            _add_group(tile, group, partial(weights, tile, first), partial(tile.load, packed, first + steps))


def stream_int8(b: Builder, panel: Panel, tokens: Tokens, high_ahead: Prefetcher, low_ahead: Prefetcher) -> None:
    """The product of up to `stream_tokens` tokens with a stored panel, which is unpacked in registers."""

    def weights(count: int, columns: int, blocks: list[int], group: Value, step: Value) -> list[Value]:
        # With one token on AVX-512, the loads run far enough ahead by themselves, and prefetches cost a tenth.
        for prefetcher in (high_ahead, low_ahead) if count > 1 or b.isa.lanes < 16 else ():
            prefetcher.advance(len(blocks) * COLUMNS * INPUT_GROUP // (2 * b.isa.steps_per_group))
        return int8_step(b, panel, columns, blocks, group * b.isa.steps_per_group + step)

    for count in b.cases(tokens.number, range(1, b.isa.stream_tokens + 1)):
        inputs, outs = tokens.addresses(b, 0, count)
        for columns in b.cases(panel.columns, (COLUMNS, PANEL)):
            width = columns if count * columns // b.isa.lanes <= b.isa.registers // 2 else COLUMNS
            with b.loop(0, panel.inputs // INPUT_GROUP) as group:
                for first in range(0, columns, width):
                    tile = Tile(b, inputs, outs, group.like(first), width // b.isa.lanes)
                    blocks = list(range(first, first + width, COLUMNS))
                    with b.when(group.equals(0)):
                        tile.clear_outputs()
                    scales = partial(group_scales, b, panel, blocks, group)
                    _add_group(tile, group, partial(weights, count, columns, blocks, group), scales)


def _add_group(
    tile: Tile, group: Value, weights: Callable[[Value], list[Value]], scales: Callable[[], list[Value]]
) -> None:
    """Sums one group exactly, in integers, and adds it to the outputs. They stay in memory, to leave registers free."""
    b, lanes, steps = tile.b, tile.b.isa.lanes, tile.b.isa.steps_per_group
    start = group * b.isa.group_bytes
    tile.start([b.load(INT32, address, start + 4 * steps + 4).broadcast(lanes) for address in tile.inputs])
    with b.loop(0, steps) as step:
        tile.step(dot_integers, weights(step), start + 4 * step)
    weight_scales = scales()
    for sums, address, out in zip(tile.sums, tile.inputs, tile.outs, strict=True):
        input_scale = b.load(FLOAT, address, start + 4 * steps).broadcast(lanes)
        for total, scale, offset in zip(sums, weight_scales, tile.offsets, strict=True):
            scaled = total.get().convert("sitofp", b.floats) * input_scale
            b.store(b.multiply_add(scaled, scale, b.load(b.floats, out, offset)), out, offset)
