"""Writers for the kinds of file that Pillow reads but cannot write. Arrays are H x W x C."""

import struct
import zlib

import numpy as np


def png(values, bits, exif=b"", key=None):
    height, width, channels = values.shape
    if bits < 8:
        digits = np.unpackbits(np.uint8(values), axis=2)[..., -bits:]
        lines = np.packbits(digits.reshape(height, -1), axis=1)
    else:
        lines = values.astype(f">u{bits // 8}", order="C").reshape(height, -1).view(np.uint8)
    step = max(1, channels * bits // 8)
    filtered = lines - np.pad(lines, ((0, 0), (step, 0)))[:, :-step]
    kind = {1: 0, 2: 4, 3: 2, 4: 6}[channels]
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", width, height, bits, kind, 0, 0, 0),
        b"eXIf": exif,
        b"tRNS": b"" if key is None else np.array(key, ">u2").tobytes(),
        b"IDAT": zlib.compress(np.insert(filtered, 0, 1, axis=1).tobytes()),
    }
    chunks = [name + body for name, body in chunks.items() if body] + [b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )


def tiff(values, dtype, *, deflate=False, planar=False, orientation=1, tags=()):
    (height, width, channels), dtype = values.shape, np.dtype(dtype)
    end = ">" if dtype.byteorder == ">" else "<"
    planes = np.moveaxis(values, 2, 0) if planar else [values]
    strips = [(zlib.compress if deflate else bytes)(p.astype(dtype).tobytes()) for p in planes]
    sizes = list(map(len, strips))
    fields = {
        256: [width],
        257: [height],
        258: [8 * dtype.itemsize] * channels,
        259: [8 if deflate else 1],
        262: [2 if channels > 2 else 1],
        273: np.cumsum([8, *sizes[:-1]]).tolist(),
        274: [orientation],
        277: [channels],
        278: [height],
        279: sizes,
        284: [1 + planar],
        339: ["uif".index(dtype.kind) + 1] * channels,
    }
    fields |= ({} if channels % 2 else {338: [2]}) | dict(tags)
    body, entries = b"".join(strips), b""
    for tag, numbers in sorted(fields.items()):
        packed = struct.pack(f"{end}{len(numbers)}H", *numbers)
        if len(packed) > 4:
            body, packed = body + packed, struct.pack(f"{end}I", 8 + len(body))
        entries += struct.pack(f"{end}HHI4s", tag, 3, len(numbers), packed)
    head = (b"MM" if end == ">" else b"II") + struct.pack(f"{end}HI", 42, 8 + len(body))
    return head + body + struct.pack(f"{end}H", len(fields)) + entries + bytes(4)


def ppm(values, white, *, plain=False):
    height, width, channels = values.shape
    head = f"P{(2 if plain else 5) + (channels == 3)}\n{width} {height}\n{white}\n".encode()
    if plain:
        return head + " ".join(map(str, values.ravel())).encode()
    return head + values.astype(">u2" if white > 255 else "u1").tobytes()
