"""A loopback TCP relay whose connections a test can delay, cut or stall."""

import queue
import socket
import threading
import time
from contextlib import suppress


def _start(work, *arguments):
    threading.Thread(target=work, args=arguments, daemon=True).start()


class Proxy:
    def __init__(self, target_port, round_trip_s=0.0, accept_after_s=0.0, port=0):
        self._server = socket.create_server(("127.0.0.1", port))
        self.port, self._target_port = self._server.getsockname()[1], target_port
        self._round_trip_s, self._sockets, self._stalled = round_trip_s, [], set()
        self._accept_after_s = accept_after_s
        self.connections = self.bytes_up = 0
        _start(self._accept)

    def _accept(self):
        with suppress(OSError):
            while True:
                _start(self._connect, self._server.accept()[0])

    def _connect(self, client):
        self._sockets.append(client)
        self.connections += 1
        time.sleep(self._round_trip_s + self._accept_after_s)  # TCP's own handshake.
        with suppress(OSError):
            server = socket.create_connection(("127.0.0.1", self._target_port))
            self._sockets.append(server)
            for source, sink in ((client, server), (server, client)):
                sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                on_the_way = queue.Queue(256)
                _start(self._take, source, on_the_way, source is client)
                _start(self._deliver, on_the_way, sink, client)
            return
        client.close()

    def _take(self, source, on_the_way, upward):
        with suppress(OSError):
            while data := source.recv(2**16):
                self.bytes_up += len(data) * upward
                on_the_way.put((time.monotonic() + self._round_trip_s / 2, data))
        on_the_way.put((time.monotonic() + self._round_trip_s / 2, b""))

    def _deliver(self, on_the_way, sink, client):
        with suppress(OSError):
            for due, data in iter(on_the_way.get, None):
                time.sleep(max(due - time.monotonic(), 0))
                if client in self._stalled:
                    return
                if not data:
                    return sink.shutdown(socket.SHUT_WR)
                sink.sendall(data)

    def stall(self):
        """Open connections fall silent, and neither end is told. New ones work."""
        self._stalled.update(self._sockets)

    def cut(self):
        while self._sockets:
            with suppress(OSError), self._sockets.pop() as end:
                end.shutdown(socket.SHUT_RDWR)

    def close(self):
        self._server.shutdown(socket.SHUT_RDWR)
        self._server.close()
        self.cut()
