"""Pickled messages that can hold file descriptors, between the host and the namespace's processes."""

import io
import os
import pickle
import socket
import struct
from typing import Any

HEADER = struct.Struct("Q")
_MOST_DESCRIPTORS = 32


class Descriptor(int):
    """In a message, it arrives as a descriptor of the same open file."""


def encode(message: object) -> tuple[bytes, list[int]]:
    descriptors: list[int] = []

    class Pickler(pickle.Pickler):
        def reducer_override(self, value: object) -> Any:
            if type(value) is not Descriptor:
                return NotImplemented
            descriptors.append(value)
            return _received, (len(descriptors) - 1,)

    body = io.BytesIO()
    Pickler(body).dump(message)
    return body.getvalue(), descriptors


def send(line: socket.socket, message: object) -> None:
    body, descriptors = encode(message)
    socket.send_fds(line, [HEADER.pack(len(body))], descriptors)
    line.sendall(body)


def receive(line: socket.socket) -> Any:
    """The descriptors of the message before are closed first, without waiting for this one. Raises `EOFError`."""
    while _descriptors:
        os.close(_descriptors.pop())
    header, descriptors, _, _ = socket.recv_fds(line, HEADER.size, _MOST_DESCRIPTORS)
    if not header:
        raise EOFError
    _descriptors.extend(descriptors)
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    return pickle.loads(line.recv(HEADER.unpack(header)[0], socket.MSG_WAITALL))


def _received(place: int) -> int:
    return _descriptors[place]


_descriptors: list[int] = []
