"""Just enough of the wire format of Protocol Buffers to read the files of Nsight Compute, TensorBoard and W&B."""

from collections.abc import Iterator


def varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        byte, at = data[at], at + 1
        value |= (byte & 127) << shift
        if byte < 128:
            return value, at
    raise ValueError("a number has no end")


def fields(data: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield each field's number and bytes. A malformed message raises `ValueError` or `IndexError`."""
    at, size = 0, len(data)
    while at < size:
        tag, at = (data[at], at + 1) if data[at] < 128 else varint(data, at)
        kind = tag & 7
        if kind == 2:
            length, at = (data[at], at + 1) if data[at] < 128 else varint(data, at)
        elif kind == 0:
            length = varint(data, at)[1] - at
        elif kind in (1, 5):
            length = 8 if kind == 1 else 4
        else:
            raise ValueError("a field is of no known type")
        if at + length > size:
            raise ValueError("a field is cut off")
        yield tag >> 3, data[at : at + length]
        at += length


def inside(data: bytes, *numbers: int) -> bytes:
    """Return a nested field, or nothing."""
    for number in numbers:
        data = dict(fields(data)).get(number, b"")
    return data


def integer(data: bytes) -> int:
    value = varint(data, 0)[0] if data else 0
    return value - 2**64 if value >= 2**63 else value
