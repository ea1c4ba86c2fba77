"""A TCP proxy in front of the tests' server, which injects failures."""

import contextlib
import select
import socket
import socketserver
import threading

_UNAVAILABLE = b"HTTP/1.1 503 Service Unavailable\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"


class _Handler(socketserver.BaseRequestHandler):
    def handle(self):
        client, fault = self.request, None
        with contextlib.suppress(OSError), socket.create_connection(self.server.target) as target:
            while True:
                (source, *_), _, _ = select.select([client, target], [], [])
                if not (data := source.recv(1 << 20)):
                    return
                if source is client:
                    fault = fault or self.server.select_fault(data)
                if fault == "503":
                    return client.sendall(_UNAVAILABLE)
                is_response = source is target and not data.startswith(b"HTTP/1.1 100")
                if fault == "disconnect" or (fault == "lose_response" and is_response):
                    return
                (target if source is client else client).sendall(data)


class FaultProxy(socketserver.ThreadingTCPServer):
    """`select_fault` maps request bytes to None, "503", "disconnect" or "lose_response"."""

    daemon_threads = True

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.target, self.select_fault = target, lambda _: None
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
