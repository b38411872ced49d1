"""A site that has no model, and speaks to a coordinator as docs/protocol.md says.

with StandIn(port, key) as site:
    site.join()
    site.take_round([bytes(size) for size in site.fragment_bytes()])
"""

import json
import math
import secrets
import socket
import ssl
import struct
from collections.abc import Sequence
from enum import IntEnum
from pathlib import Path
from typing import Any

GREETING, HEARTBEAT, DATA, END = 1, 3, 4, 5
FRAME_BYTES, WINDOW, BLOCK = 16380, 32 << 20, 128
BLOCK_BYTES = {"exact": 512, "bf16": 256, "fp8": 132, "int8": 132, "int4": 68}


class Kind(IntEnum):
    HANDSHAKE = 1
    WEIGHTS = 4
    READY = 9
    ANNOUNCEMENT = 10
    UPDATE = 11
    REPORT = 12
    DONE = 13
    START = 14
    SUM = 15
    VERDICT = 16
    CALL = 17
    HALT = 18


class SessionEndedError(Exception):
    """The coordinator has sent an end frame, whose reason is the message."""


def fragment_blocks(shapes: Sequence[Sequence[int]]) -> list[tuple[int, bool]]:
    """Each fragment's number of blocks, and whether it holds matrices."""
    total = sum(map(math.prod, shapes))
    capacity = min(max(math.ceil(total // 64 / BLOCK), 32), 8192)
    fragments = []
    for matrices in (True, False):
        own = (shape for shape in shapes if (len(shape) >= 2) == matrices)
        full, rest = divmod(sum(math.ceil(math.prod(shape) / BLOCK) for shape in own), capacity)
        fragments += [(blocks, matrices) for blocks in [capacity] * full + [rest] if blocks]
    return fragments


class StandIn:
    """One session on one connection to loopback. It uses only stream 0."""

    def __init__(self, port: int, key: Path) -> None:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = False  # the key file pins the coordinator's certificate
        context.load_cert_chain(key)
        context.load_verify_locations(key)
        self._sent = self._consumed_there = self._received = self._reported = 0
        self._inbox = bytearray()
        process = 1 + secrets.randbits(63)
        for dial in range(1, 1000):
            plain = socket.create_connection(("127.0.0.1", port), timeout=120)
            plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._socket = context.wrap_socket(plain)
            self._file = self._socket.makefile("rb")
            greeting = b"farspan\n" + struct.pack("<I4Q48x", 1, process, dial, process, 0)
            self._write(GREETING, greeting)
            kind, body = self._read()
            if kind == GREETING and struct.unpack_from("<Q", body, 28)[0] != 0:
                break
            self.close()
        self.terms: dict[str, Any] = json.loads(self.receive()[1])

    def __enter__(self) -> "StandIn":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._file.close()
        self._socket.close()

    def fragment_bytes(self) -> list[int]:
        fragments = fragment_blocks([tensor["shape"] for tensor in self.terms["tensors"]])
        wire = self.terms["wire"]
        return [blocks * BLOCK_BYTES[wire if lossy else "exact"] for blocks, lossy in fragments]

    def join(self) -> int:
        """Returns the step that the run is at."""
        self.send(Kind.READY)
        step, _, _, roles = struct.unpack("<3QB", self.receive()[1])
        self._skip_state(roles)
        return int(step)

    def take_round(self, fragments: Sequence[bytes], tokens: int = 1) -> tuple[bool, bool]:
        """Returns whether the sum is applied, and whether this site's update was refused."""
        self.send(Kind.ANNOUNCEMENT, struct.pack("<2Q", tokens, 1))
        for fragment in fragments:
            self.send(Kind.UPDATE, fragment)
        used = b"\xff" * math.ceil(len(self.terms["tensors"]) / 8)
        self.send(Kind.REPORT, struct.pack("<dQ", 0, 1) + used)
        while (message := self.receive())[0] != Kind.VERDICT:
            continue
        return bool(message[1][16]), bool(message[1][17])

    def finish(self) -> None:
        """Takes the final weights, and waits to be sent away."""
        self._skip_state(1)
        self.send(Kind.DONE)
        try:
            self.receive()
        except SessionEndedError:
            self._write(END, b"\1")

    def send(self, kind: int, payload: bytes = b"") -> None:
        data = memoryview(struct.pack("<BQ", kind, len(payload)) + payload)
        for start in range(0, len(data), FRAME_BYTES):
            part = data[start : start + FRAME_BYTES]
            while self._sent + len(part) - self._consumed_there > WINDOW:
                self._take_frame()
            self._write(DATA, bytes(part))
            self._sent += len(part)

    def receive(self) -> tuple[int, bytes]:
        kind, size = struct.unpack("<BQ", self._take(9))
        return kind, self._take(size)

    def _skip_state(self, roles: int) -> None:
        for _ in range(roles * len(self.fragment_bytes())):
            self.receive()

    def _take(self, size: int) -> bytes:
        while len(self._inbox) < size:
            self._take_frame()
        taken = bytes(self._inbox[:size])
        del self._inbox[:size]
        return taken

    def _take_frame(self) -> None:
        kind, body = self._read()
        if kind == END:
            raise SessionEndedError(body[1:].decode())
        if kind == DATA:
            self._inbox += body
            self._received += len(body)
        elif kind == HEARTBEAT:
            self._consumed_there = struct.unpack_from("<Q", body, 16)[0]
        if kind == HEARTBEAT or self._received - self._reported > 1 << 20:
            self._reported = self._received
            self._write(HEARTBEAT, struct.pack("<3Q32x", 0, self._received, self._received))

    def _write(self, kind: int, body: bytes) -> None:
        self._socket.sendall(struct.pack("<BBH", kind, 0, len(body)) + body)

    def _read(self) -> tuple[int, bytes]:
        if len(header := self._file.read(4)) < 4:
            raise ConnectionError("the coordinator has closed the connection")
        kind, _, size = struct.unpack("<BBH", header)
        return kind, self._file.read(size)
