"""The example Dockerfile, run as a script. Its server answers as vLLM's own does."""

import contextlib
import json
import os
import shlex
import shutil
import string
import tempfile
import venv
from pathlib import Path

import huggingface_hub
import pytest
import sandbox
from hosts import vllm_runs
from hosts.vllm_plugin import MARKS, STOCK, forms_in, said
from processes import run, script
from support import ROOT, needs

from cake_jit.integrations.vllm.parts import TESTED_VERSIONS

pytestmark = MARKS

# Each goes on in one way only, so that no rounding decides between two words.
PROMPTS = ["1, 2, 3, 4, 5, 6,", "Monday, Tuesday, Wednesday,", "a b c d e f g h"]


class Docker:
    """Runs a Dockerfile's instructions, with /app moved into `root`.

    A virtual environment that sees vLLM's packages stands in for the base image, and no index is
    asked. After USER, commands run as a nobody, with `root` read-only and no compiler; where
    there are no mount namespaces, they only get another home.
    """

    def __init__(self, root, home, **build_args):
        self.root, self.home, self.build_args = root, home, build_args
        self.prefix, self.arguments, self.env, self.command = [], {}, {}, None

    def build(self, text):
        for line in text.replace("/app", f"{self.root}/app").splitlines():
            if line and not line.startswith("#"):
                word, _, rest = line.partition(" ")
                getattr(self, word)(rest)

    def FROM(self, rest):
        assert rest.removeprefix("vllm/vllm-openai:v") in TESTED_VERSIONS
        usr = self.root / "usr"
        venv.create(usr, symlinks=True)
        paths = run(vllm_runs.PYTHON, "-P", "-c", "import sys; print(*sys.path, sep='\\n')").stdout
        (site,) = usr.glob("lib/*/site-packages")
        (site / "base.pth").write_text(paths.replace(f"{ROOT}\n", ""))
        script(usr / "bin/vllm", 'exec python3 -P -m vllm.entrypoints.cli.main "$@"')
        self.env = {"PATH": f"{usr}/bin{os.pathsep}{os.environ['PATH']}", "PIP_NO_INDEX": 1}
        self.env |= {"CAKE_JIT_CACHE_DIR": None, "CAKE_JIT_LEDGER": None}
        self.env["PIP_NO_BUILD_ISOLATION"] = 0  # which, to pip, means no isolation

    def ARG(self, rest):
        name, _, default = rest.partition("=")
        self.arguments[name] = self.build_args.get(name, default)

    def ENV(self, rest):
        words = shlex.split(string.Template(rest).substitute(self.arguments | self.env))
        self.env.update(word.split("=", 1) for word in words)

    def COPY(self, rest):
        *sources, target = rest.split()
        for source in (ROOT / each for each in sources):
            if source.is_dir():
                shutil.copytree(source, target, symlinks=True)
            else:
                os.makedirs(target, exist_ok=True)
                shutil.copy(source, target)

    def USER(self, rest):
        with contextlib.suppress(pytest.skip.Exception):
            self.prefix = sandbox.command("--image", self.root)
        self.prefix += ["env", f"USER={rest}", f"HOME={self.home}", f"TMPDIR={self.home}"]

    def RUN(self, rest):
        env = self.arguments | self.env
        return run(*self.prefix, "sh", "-c", rest, env=env, cwd="/", umask=0o022).stdout

    def ENTRYPOINT(self, rest):
        self.command = [*self.prefix, *json.loads(rest)]


@pytest.fixture
def model(tmp_path):
    name, files = "HuggingFaceTB/SmolLM2-135M-Instruct", ["*.json", "model.safetensors"]
    try:
        cached = huggingface_hub.snapshot_download(name, allow_patterns=files)
    except OSError:
        needs(False, "the model")
    yield shutil.copytree(cached, tmp_path / "model")
    shutil.rmtree(tmp_path / "model")


@pytest.fixture
def home():
    """Not under `tmp_path`, which the image's user cannot write."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        yield Path(folder)


def texts_of(url):
    body = {"prompt": PROMPTS, "max_tokens": 8, "temperature": 0}
    return [each["text"] for each in vllm_runs.ask(f"{url}/v1/completions", body)["choices"]]


def test_the_image_serves_smollm2_with_our_kernels(tmp_path, home, model):
    with vllm_runs.serve(model, env=STOCK) as (url, log):
        expected = texts_of(url)
    assert expected[1].startswith(" Thursday, Friday")
    assert not said(log.read_text())

    tmp_path.chmod(0o755)
    docker = Docker(tmp_path, home, MODEL=model, ARCH="cpu")
    docker.build((ROOT / "scripts/examples/Dockerfile").read_text())
    assert str(tmp_path / "usr") in docker.RUN("python3 -c 'import cake_jit; print(cake_jit)'")
    env = docker.env | {"CAKE_JIT_RECORD": home / "usage.txt"}
    env |= {"VLLM_CACHE_ROOT": None, "VLLM_RPC_BASE_PATH": None}
    with vllm_runs.served_by(docker.command, env=env) as (url, log):
        assert texts_of(url) == expected
    (line,) = said(log.read_text())
    assert "norms (61)" in line
    assert "linear (31), mlp (30)" in line
    assert {"rms_norm.fwd", "gated_act.fwd"} <= forms_in(home / "usage.txt")
