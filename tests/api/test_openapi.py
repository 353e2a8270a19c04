"""Schemathesis, on the server's own OpenAPI document. A longer run: --cases 2000."""

import json
import math
import re
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from tests.support import commands
from tests.support.samples import ROOT
from tests.support.stocked import matmul

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
TOKEN = "0123456789abcdef" * 2


@pytest.mark.thorough
def test_every_reply_is_as_documented(request, home, tmp_path):
    with commands.server(TUNERY_HOME=str(home), TUNERY_ADMIN_TOKEN=TOKEN) as url:
        command = [
            Path(sys.executable).with_name("schemathesis"),
            "run",
            f"{url}/openapi.json",
            "--seed",
            str(request.config.getoption("seed")),
        ]
        command += ["--checks", CHECKS, "--phases", "fuzzing", "--header", f"Authorization: Bearer {TOKEN}"]
        # The first example is the simplest one, whatever the seed.
        examples = 1 + math.ceil(request.config.getoption("cases") / 6)
        command += ["--max-examples", str(examples), "--request-timeout", "120"]
        done = subprocess.run(command, cwd=tmp_path, env={"NO_PROXY": "*"}, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        assert re.search(r"\b[1-9]\d* generated", done.stdout), done.stdout
        assert httpx.get(f"{url}/readyz", trust_env=False).is_success


USES_THE_CLIENT = """
import sys
from generated import AuthenticatedClient, models
from generated.api.default import get_batch, get_library, get_result, list_jobs, submit_batch

client = AuthenticatedClient(sys.argv[1], sys.argv[2], httpx_args={"trust_env": False})
asked = models.BatchRequest(scripts=[sys.argv[3]], trials=1, target="cpu")
sent = submit_batch.sync(client=client, body=asked)
(job,) = get_batch.sync(sent.id, client=client, wait=120).jobs
assert isinstance(job.best, models.Result) and job.finished_at > job.created_at
(listed,) = list_jobs.sync(client=client, brief=True).items
assert isinstance(listed.best, models.BriefResult) and listed.best.id == job.best.id
assert get_library.sync(job.best.id, client=client).payload.read(2) == b"PK"
assert get_result.sync("nothing", client=client).detail == "there is no result nothing"
"""


@pytest.mark.thorough
def test_a_whole_client_is_generated_without_a_warning_and_works(home, tmp_path):
    programs = ROOT / ".venv/generator/bin"
    with commands.server(TUNERY_HOME=str(home), TUNERY_ADMIN_TOKEN=TOKEN) as url:
        document = httpx.get(f"{url}/openapi.json", trust_env=False).json()
        (tmp_path / "openapi.json").write_text(json.dumps(document))
        command = [programs / "openapi-python-client", "generate", "--path", "openapi.json", "--meta", "none"]
        options = {"cwd": tmp_path, "env": {"PATH": str(programs)}, "capture_output": True, "text": True}
        done = subprocess.run([*command, "--output-path", "generated", "--fail-on-warning"], **options)
        assert done.returncode == 0 and "arning" not in done.stdout + done.stderr, done.stdout + done.stderr
        operations = {one["operationId"] for path in document["paths"].values() for one in path.values()}
        assert {file.stem for file in tmp_path.glob("generated/api/default/[!_]*.py")} == operations
        done = subprocess.run([programs / "python", "-c", USES_THE_CLIENT, url, TOKEN, matmul(8)], **options)
        assert done.returncode == 0, done.stderr
