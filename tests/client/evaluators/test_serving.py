"""Refusals only. tests/server/evaluators calls what `serve` serves."""

import socket

import pytest

from casi import CasiError
from casi.evaluators import serve


class Constant:
    version = "1"

    def evaluate(self, pools):
        return [1.0] * len(pools)


def test_listening_beyond_loopback_needs_a_credential():
    # The plug-in cannot be loaded, so nothing would listen even if the guard were gone.
    with pytest.raises(CasiError, match=r"needs TLS .* insecure=True"):
        serve(object, host="0.0.0.0")


def test_a_port_in_use_is_refused():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(CasiError, match=f"cannot listen on 127.0.0.1:{port}"):
            serve(Constant, port=port)
