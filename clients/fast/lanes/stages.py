"""The two ends of a convolution's product, for one tile, and their transposes.

    forward:   x  -gather->  work  -multiply->  work  -emit->     y
    backward:  dy -spread->  work  -multiply->  work  -scatter->  dx

Images are one group's, [pixels, channels], and `work` is one tile's. A pixel outside the image is
read from `blank`, and written to the last slot of `work`, which is free by then.
"""

from collections.abc import Iterator

from clients.fast.lanes import winograd
from clients.fast.lanes.gates import WINDOWS, largest, routed
from clients.fast.lanes.vectors import (
    Floats,
    Integers,
    Masks,
    Value,
    Vectors,
    cases,
    inlined,
    loop,
)

_TILE = winograd.ELEMENTS
_KINDS = (_TILE, *WINDOWS)  # of tile, by their number of elements


def _pixel(image: Vectors, pixel: Value, outside: Vectors) -> Vectors:
    return image.at(pixel).unless(pixel < 0, outside)


def _spare(work: Vectors) -> Vectors:
    return work.at(work.shape[0] - 1)


def _layouts(work: Vectors, gates: Masks) -> Iterator[tuple[int, list[list[int]]]]:
    """Yield the tile's number of elements, and its outputs as the windows that are pooled."""
    for elements in cases(work.shape[0] - 1, _KINDS):
        if elements != _TILE:
            yield elements, [list(range(elements))]
            continue
        for window in cases(gates.shape[2], (1, 4)):
            corners, steps = (range(16), [0]) if window == 1 else ([0, 2, 8, 10], [0, 1, 4, 5])
            yield elements, [[corner + step for step in steps] for corner in corners]


@inlined
def gather(x: Vectors, reads: Integers, blank: Vectors, work: Vectors) -> None:
    (elements, taps), channels = reads.shape, x.shape[1]
    for kind in cases(elements, _KINDS):
        if kind == _TILE:
            pixels = [_pixel(x, reads[e, 0], blank) for e in range(_TILE)]
            for c in loop(channels):
                tile = [pixel[c] for pixel in pixels]
                for e, value in enumerate(winograd.on_both_axes(winograd.to_basis, tile)):
                    work[e + 1, c] = value
            continue
        for element in loop(elements):
            for tap in loop(taps):
                pixel = _pixel(x, reads[element, tap], blank)
                for c in loop(channels):
                    work[element + 1, tap * channels + c] = pixel[c]


@inlined
def scatter(work: Vectors, reads: Integers, earlier: Integers, blank: Vectors, dx: Vectors) -> None:
    """Tiles overlap, so each adds to what earlier ones left."""
    (elements, taps), channels = reads.shape, dx.shape[1]

    def ends(element: Value | int, tap: Value | int) -> tuple[Vectors, Vectors]:
        before = _pixel(dx, earlier[element, tap], blank)
        return before, _pixel(dx, reads[element, tap], _spare(work))

    for kind in cases(elements, _KINDS):
        if kind == _TILE:
            pixels = [ends(e, 0) for e in range(_TILE)]
            for c in loop(channels):
                tile = [work[e, c] for e in range(_TILE)]
                values = winograd.on_both_axes(winograd.to_basis_transposed, tile)
                for (before, after), value in zip(pixels, values, strict=True):
                    after[c] = before[c] + value
            continue
        for element in loop(elements):
            for tap in loop(taps):
                before, after = ends(element, tap)
                for c in loop(channels):
                    after[c] = before[c] + work[element, tap * channels + c]


@inlined
def emit(
    work: Vectors, bias: Floats, floor: Value, writes: Integers, gates: Masks, y: Vectors
) -> None:
    for elements, windows in _layouts(work, gates):
        pixels = [_pixel(y, writes[w], _spare(work)) for w in range(len(windows))]
        for c in loop(y.shape[1]):
            tile = [work[e, c] for e in range(elements)]
            if elements == _TILE:
                tile[7] += bias[c]  # the one element that all 16 outputs take with weight 1
                tile = list(winograd.on_both_axes(winograd.from_basis, tile))
            else:
                tile = [value + bias[c] for value in tile]
            for w, window in enumerate(windows):
                pixels[w][c] = largest([tile[i] for i in window], floor, gates.at(c, w))


@inlined
def spread(
    dy: Vectors,
    writes: Integers,
    gates: Masks,
    blank: Vectors,
    work: Vectors,
    bias_gradient: Vectors | None,
) -> None:
    for elements, windows in _layouts(work, gates):
        pixels = [_pixel(dy, writes[w], blank) for w in range(len(windows))]
        for c in loop(dy.shape[1]):
            shares: dict[int, Value] = {}
            for w, window in enumerate(windows):
                values = routed(pixels[w][c], len(window), gates.at(c, w))
                shares.update(zip(window, values, strict=True))
            tile = [shares[i] for i in sorted(shares)]
            if elements == _TILE:
                tile = list(winograd.on_both_axes(winograd.from_basis_transposed, tile))
            for e, value in enumerate(tile):
                work[e + 1, c] = value
            if bias_gradient is not None:
                bias_gradient[c] += tile[7] if elements == _TILE else sum(tile[1:], tile[0])
