"""hf:org/name, against a stand-in for the hub on this machine."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

import tracer
from tests.huggingface.test_files import LLAMA
from tracer.config.huggingface.hub import _fetch

CONFIG = "/resolve/main/config.json"


@pytest.fixture
def serve(monkeypatch, tmp_path):
    """Start a server that answers each path with a status and a body, or a place to go."""
    servers = []
    _fetch.cache_clear()  # a port may come round again

    def start(pages):
        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                server.asked.append((self.path, self.headers["Authorization"]))
                status, text = pages.get(self.path, (404, ""))
                self.send_response(status)
                if status == 307:
                    self.send_header("Location", text)
                self.end_headers()
                self.wfile.write(text.encode())

            def log_message(self, *_):
                pass

        servers.append(server := HTTPServer(("127.0.0.1", 0), Handler))
        server.asked, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        return server

    monkeypatch.setenv("TRACER_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("HF_TOKEN", raising=False)
    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def test_a_config_is_fetched_once_by_each_process_and_never_stored(serve, tmp_path):
    hub = serve({f"/org/name{CONFIG}": (200, json.dumps(LLAMA))})
    for _ in range(2):
        assert tracer.load_config("hf:org/name") == tracer.load_config(LLAMA)
    assert len(hub.asked) == 1
    assert not list(tmp_path.iterdir())


def test_the_token_goes_to_the_hub_and_nowhere_else(serve, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "made-up")
    elsewhere = serve({"/file": (200, json.dumps(LLAMA))})
    hub = serve({f"/org/name{CONFIG}": (307, "/moved"), "/moved": (307, f"{elsewhere.url}/file")})
    tracer.load_config("hf:org/name")
    assert [token for _, token in hub.asked] == ["Bearer made-up"] * 2
    assert elsewhere.asked == [("/file", None)]


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ((401, ""), "HF_TOKEN"),
        ((404, ""), "no config.json"),
        ((503, ""), "status 503"),
        ((200, "<html>Sign in to the Wi-Fi"), "line 1"),
        ((200, '{"architecture": "resnet18"}'), "no transformers model"),
    ],
)
def test_a_bad_answer_is_explained(serve, answer, message):
    serve({f"/org/name{CONFIG}": answer})
    with pytest.raises(tracer.InputError, match=f"hf:org/name: .*{message}"):
        tracer.load_config("hf:org/name")


def test_a_hub_that_is_down(serve):
    hub = serve({})
    hub.shutdown()
    hub.server_close()
    with pytest.raises(tracer.InputError, match="can't be reached"):
        tracer.load_config("hf:org/name")


@pytest.mark.parametrize("name", ["", "a/b/c", "../x", "org/name?x=1", "org/na me"])
def test_a_wrong_name_is_never_asked_for(serve, name):
    hub = serve({})
    with pytest.raises(tracer.InputError, match="hf:org/name"):
        tracer.load_config(f"hf:{name}")
    assert not hub.asked
