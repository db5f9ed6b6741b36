"""The example server, the Dockerfile's stages and the soak script."""

import contextlib
import http.client
import json
import os
import re
import shlex
import shutil
import sys

import pytest
import sandbox
import torch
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


class Docker:
    """Runs a Dockerfile's instructions with /app moved to a temporary folder.

    Packages come from the test's environment instead of an index. After USER, commands run as that
    user, with /app read-only and no compiler.
    """

    def __init__(self, folder, **build_args):
        self.folder, self.app, self.build_args = folder, folder / "app", build_args
        self.stage, self.command = None, None

    def build(self, text):
        for line in text.replace("/app", str(self.app)).splitlines():
            if line and not line.startswith("#"):
                word, _, rest = line.partition(" ")
                getattr(self, word)(rest)

    def FROM(self, rest):
        if self.stage:
            self.app.rename(self.folder / self.stage)
        self.app.mkdir()
        self.stage, self.prefix = rest.partition(" AS ")[2], []
        libraries = [path for path in sys.path if os.path.isdir(path)]
        libraries = [path for path in libraries if not os.path.isdir(f"{path}/cake_jit")]
        self.env = {
            "CAKE_JIT_CACHE_DIR": None,
            "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]),
            "PYTHONPATH": os.pathsep.join(libraries),
            **dict.fromkeys(["PIP_NO_INDEX", "PIP_NO_DEPS", "PIP_IGNORE_INSTALLED"], 1),
            "PIP_NO_BUILD_ISOLATION": 0,  # which, to pip, means no isolation
        }

    def ARG(self, rest):
        name, _, default = rest.partition("=")
        self.env[name] = self.build_args.get(name, default)

    def ENV(self, rest):
        self.env.update(word.split("=", 1) for word in shlex.split(rest))

    def COPY(self, rest):
        *sources, target = rest.split()
        if stage := re.fullmatch("--from=(.*)", sources[0]):
            sources = [
                each.replace(str(self.app), str(self.folder / stage[1])) for each in sources[1:]
            ]
        for source in (ROOT / each for each in sources):
            if source.is_dir():
                shutil.copytree(source, target, symlinks=True)
            else:
                os.makedirs(target, exist_ok=True)
                shutil.copy(source, target)

    def USER(self, rest):
        assert int(rest) == sandbox.NOBODY
        self.prefix = sandbox.command("--image", self.app)

    def RUN(self, rest):
        run(*self.prefix, "sh", "-c", rest, env=self.env, cwd="/", umask=0o022)

    def CMD(self, rest):
        self.command = [*self.prefix, *json.loads(rest)]


@pytest.mark.slow
def test_the_dockerfiles_stages(tmp_path):
    sandbox.command()  # skips at once if it must
    docker = Docker(tmp_path, ARCH="9.0 cpu")
    docker.build((EXAMPLES / "Dockerfile").read_text())
    where = [
        *docker.prefix,
        docker.app / "venv/bin/python",
        "-c",
        "import cake_jit; print(cake_jit)",
    ]
    assert str(docker.app) in run(*where, env=docker.env).stdout
    hopper = torch.cuda.is_available() and target_of("cuda").arch == "sm_90a"
    device = "cuda" if hopper else "cpu"
    with serving(*docker.command, f"--device={device}", env=docker.env) as (port, _):
        check_batches(port, device)


@pytest.mark.slow
def test_a_short_soak():
    output = run(sys.executable, ROOT / "scripts/soak.py", "--processes=4", "--kills=8").stdout
    assert re.fullmatch(r"8 killed, \d+ finished, 0 failed, 0 hung, 0 corrupt\n", output)
