"""A site whose only way out is an HTTP proxy."""

import base64
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress

import pytest

import forked
from files import contents, small_job
from pairs import Pair
from processes import flags, only_error
from stars import small_star

# No name server knows it, so only the proxy can reach it.
HOST = "cloud.invalid"
OPEN = b"HTTP/1.1 200 Connection established\r\nVia: test\r\n\r\n"


def pump(source, sink, record):
    with suppress(OSError):
        while chunk := source.recv(1 << 16):
            record += chunk
            sink.sendall(chunk)
        sink.shutdown(socket.SHUT_WR)


@contextmanager
def proxy_to(port, answers):
    """Gives the `answers` in turn, then the last again. Yields its address, and what it got."""
    requests, tunnelled = [], bytearray()

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            request = b""
            while not request.endswith(b"\r\n\r\n"):
                request += self.request.recv(1)
            requests.append(request.decode())
            answer = answers[min(len(requests), len(answers)) - 1]
            self.request.sendall(answer)
            if answer != OPEN:
                return
            with socket.create_connection(("127.0.0.1", port)) as target:
                back = threading.Thread(target=pump, args=(target, self.request, bytearray()))
                back.start()
                pump(self.request, target, tunnelled)
                back.join()

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        try:
            yield f"127.0.0.1:{server.server_address[1]}", requests, tunnelled
        finally:
            server.shutdown()


def test_an_edge_tunnels_by_connect_and_sends_sni(tmp_path, keys):
    pair = Pair(tmp_path, keys, small_job(tmp_path, num_hidden_layers=3) | {"steps": 2})
    answers = [b"HTTP/1.1 502 Bad Gateway\r\n\r\n", OPEN]
    with (
        pair.listening_cloud() as cloud,
        proxy_to(pair.port, answers) as (address, requests, tunnelled),
        pair.edge(cloud=f"{HOST}:443", proxy=f"http://ann:s%40cret@{address}") as edge,
    ):
        output = edge.finish()
        cloud.finish()
    assert "answered 502 Bad Gateway" in output
    assert requests[-1].startswith(f"CONNECT {HOST}:443 HTTP/1.1\r\n")
    assert f"Basic {base64.b64encode(b'ann:s@cret').decode()}\r\n" in requests[-1]
    assert HOST.encode() in tunnelled[:2000]
    assert not any(b"cret" in file for file in [output.encode(), *contents(pair.edge_out).values()])
    assert "activation" in (pair.edge_out / "link.log").read_text()


@pytest.mark.parametrize(
    ("status", "remedy"), [(b"407 Who are you", "USER:PASSWORD"), (b"403 No", "only to port 443")]
)
def test_a_proxys_refusal_ends_the_command_at_once(tmp_path, star_keys, status, remedy):
    star = small_star(tmp_path, star_keys)
    with (
        proxy_to(star.port, [b"HTTP/1.0 " + status + b"\r\n\r\n"]) as (address, _, _),
        star.site("a", join=f"{HOST}:7070", proxy=address) as site,
    ):
        message = only_error(site.finish(2))
    assert f"--proxy {address} answered {status.decode()}" in message
    assert remedy in message


def test_https_proxy_is_not_followed_in_silence_or_ignored_in_silence(tmp_path, star_keys):
    star = small_star(tmp_path, star_keys, names="a")
    with star.listening(steps=1), proxy_to(star.port, [OPEN]) as (address, requests, _):
        link = {"join": f"127.0.0.1:{star.port}", "key": star_keys / "a.pem"}
        options = star.sites["a"] | link | {"model": star.job["model"], "out": tmp_path / "a"}
        command = forked.command_of("train", **options)
        with forked.Fork(command, {"HTTPS_PROXY": f"http://{address}"}) as site:
            assert "HTTPS_PROXY is set, but the link uses a proxy only if --proxy" in site.finish()
    assert not requests


@pytest.mark.parametrize(
    "url",
    [
        "https://proxy:1",
        "socks5://proxy:1",
        "http://a:hid@den@proxy:1",
        "proxy:1/path",
        "http://proxy:99999",
    ],
)
def test_a_malformed_proxy_is_refused_without_its_password(call, job, keys, url):
    link = {"cloud": "127.0.0.1:1", "key": keys / "edge.pem", "proxy": url, "nproc": 2}
    message = only_error(call("train", *flags(**job | link), status=2))
    assert message.startswith("--proxy must be http://HOST:PORT")
    assert "hid" not in message
