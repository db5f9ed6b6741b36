"""The example server and the soak script."""

import contextlib
import http.client
import re
import sys

import pytest
from processes import cli, finish, run, start
from support import FWD_ROW, ROOT, as_bytes, normals

from cake_jit.routing.devices import target_of

EXAMPLES = ROOT / "scripts/examples"


@contextlib.contextmanager
def serving(*command, **keywords):
    """Yields the port, and each worker's line once both are ready."""
    server = start(*command, "--host=127.0.0.1", "--port=0", "--workers=2", **keywords)
    try:
        lines = [server.stdout.readline() for _ in range(3)]
        assert all(lines), server.stderr.read()
        yield int(lines[0].rpartition(":")[2]), lines[1:]
    finally:
        server.terminate()
        result = finish(server, None)
    assert result.returncode == 0, result.stderr


def post(port, body):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as client:
        client.request("POST", "/", body)
        reply = client.getresponse()
        return reply.status, reply.read()


def check_batches(port, device):
    for rows in (128, 1, 3, 100, 17, 129, 2000, 22000):
        x, _ = normals(rows, 1536, seed=rows)
        q = FWD_ROW.expected(x.to(device), None)
        expected = b"".join(
            as_bytes(t).cpu().numpy().tobytes() for t in (q.row_output, q.row_scales)
        )
        status, reply = post(port, as_bytes(x).numpy().tobytes())
        assert (status, reply == expected) == (200, True), rows
    assert post(port, b"half a row")[0] == 400


@pytest.mark.slow
def test_the_server_serves_any_batch_size_without_compiling(device, quick_cache):
    command = [sys.executable, EXAMPLES / "server.py", f"--device={device.type}"]
    env = {"CAKE_JIT_NO_COMPILE": 1}
    assert "cake-jit prewarm" in run(*command, "--port=0", env=env, status=1).stderr
    cli("prewarm", "--arch", target_of(device).arch, "--from", EXAMPLES / "usage.txt")
    with serving(*command, env=env) as (port, workers):
        assert all(f"with {5 if device.type == 'cuda' else 0} graphs" in line for line in workers)
        check_batches(port, device)


@pytest.mark.slow
def test_a_short_soak():
    output = run(sys.executable, ROOT / "scripts/soak.py", "--processes=4", "--kills=8").stdout
    assert re.fullmatch(r"8 killed, \d+ finished, 0 failed, 0 hung, 0 corrupt\n", output)
