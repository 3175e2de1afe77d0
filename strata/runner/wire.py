"""Messages on the socket between the two processes: a length, then MessagePack."""

import struct

from msgspec import Struct, msgpack

HEADER = struct.Struct("<I")


def frame(message: Struct) -> bytes:
    body = msgpack.encode(message)
    return HEADER.pack(len(body)) + body
