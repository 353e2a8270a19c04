"""The deployment files, as Compose and kustomize read them. No image is built: their commands run here.

Addresses are all that is changed: every listener stays on loopback, at a free port.
"""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tomllib
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import kubernetes_validate
import pytest
import yaml

from tests.support import standin
from tests.support.commands import NO_GPU
from tests.support.servers import free_port, wait_until
from tests.support.toy_child import DO, Text
from tunery_core.sandbox.parent import Sandbox

ROOT = Path(__file__).parents[1]
SECRETS = ("POSTGRES_PASSWORD", "REDIS_PASSWORD", "TUNERY_ADMIN_TOKEN")
# The images have the installed `tunery` and its Python first on their PATH too.
_FOLDERS = [Path(sys.executable).parent, ROOT / ".venv/programs/bin", os.environ["PATH"]]
PATH = os.pathsep.join(map(str, [*_FOLDERS, *Path("/usr/lib/postgresql").glob("*/bin")]))


def shell(command, env=None, cwd=None):
    variables = {"PATH": PATH, **NO_GPU, **(env or {})}
    return subprocess.run(command, env=variables, cwd=cwd, capture_output=True, text=True, timeout=120)


def output_of(command, **options):
    done = shell(command, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def instructions(stage):
    """The last of each kind in a stage of the Dockerfile, or in those that it starts from."""
    text = (ROOT / "deploy/Dockerfile").read_text()
    parent, body = re.search(rf"^FROM (\S+) AS {stage}\n(.*?)(?=^FROM|\Z)", text, re.M | re.S).groups()
    return ({} if ":" in parent else instructions(parent)) | dict(re.findall(r"^([A-Z]+) (.*)", body, re.M))


def entrypoint(stage):
    return json.loads(instructions(stage)["ENTRYPOINT"])


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A copy, so that a developer's own .env is neither read nor touched."""
    folder = tmp_path_factory.mktemp("compose")
    shutil.copy(ROOT / "docker-compose.yml", folder)
    output_of([ROOT / "deploy/make-env"], cwd=folder)
    return folder


@pytest.fixture(scope="module")
def secrets(project):
    return dict(line.split("=") for line in (project / ".env").read_text().split())


@pytest.fixture(scope="module")
def services(project):
    return yaml.safe_load(output_of(["docker-compose", "--profile", "gpu", "config"], cwd=project))[
        "services"
    ]


@pytest.fixture(scope="module")
def manifests():
    build = ["kustomize", "build"] if shutil.which("kustomize", path=PATH) else ["kubectl", "kustomize"]
    return list(yaml.safe_load_all(output_of([*build, ROOT / "deploy/kubernetes"])))


@pytest.fixture(scope="module")
def pods(manifests):
    deployments = (manifest for manifest in manifests if manifest["kind"] == "Deployment")
    return {d["metadata"]["name"].removeprefix("tunery-"): d["spec"]["template"] for d in deployments}


def test_make_env_writes_private_secrets_once(project, secrets):
    before = (project / ".env").read_text()
    assert tuple(secrets) == SECRETS and len(set(secrets.values())) == len(SECRETS)
    assert all(re.fullmatch("[0-9a-f]{64}", secret) for secret in secrets.values())
    assert (project / ".env").stat().st_mode & 0o777 == 0o600
    assert shell([ROOT / "deploy/make-env"], cwd=project).returncode == 1
    assert (project / ".env").read_text() == before


@pytest.mark.parametrize("missing", SECRETS)
def test_compose_has_no_default_for_a_secret(missing, secrets, tmp_path):
    shutil.copy(ROOT / "docker-compose.yml", tmp_path)
    others = {name: secret for name, secret in secrets.items() if name != missing}
    refused = shell(["docker-compose", "config"], others, tmp_path)
    assert refused.returncode and "run deploy/make-env first" in refused.stderr


def test_no_secret_is_on_a_command_line(services, secrets):
    lines = [[s.get(part) for part in ("command", "entrypoint", "healthcheck")] for s in services.values()]
    assert not any(secret in str(lines) for secret in secrets.values())
    assert "--from-literal" not in (ROOT / "docs/how-to/deploy.md").read_text()


def test_compose_publishes_only_the_api_and_gives_workers_no_token(services, secrets):
    assert [name for name, service in services.items() if "ports" in service] == ["api"]
    (published,) = services["api"]["ports"]
    assert "127.0.0.1" in str(published)
    assert [name for name in services if secrets["TUNERY_ADMIN_TOKEN"] in str(services[name])] == ["api"]
    assert {name: s["profiles"] for name, s in services.items() if "profiles" in s} == {"worker-gpu": ["gpu"]}
    for service in services.values():
        user = service.get("user") or instructions(service["build"]["target"])["USER"]
        assert user in ("postgres", "redis", "10001:10001")
        assert service["cap_drop"] == ["ALL"] and service["healthcheck"]["test"][0] == "CMD"


def test_the_build_context_is_what_the_wheel_needs_and_no_more():
    pyproject = tomllib.loads((ROOT / "pyproject.toml").read_text())
    packages = pyproject["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    needed = {"pyproject.toml", "requirements.lock", *(package.split("/")[0] for package in packages)}
    needed |= {pyproject["project"]["readme"], *pyproject["project"]["license-files"]}
    patterns = re.findall(r"^[^#\n].*", (ROOT / ".dockerignore").read_text(), re.M)
    assert patterns[0] == "*"
    assert {pattern[1:] for pattern in patterns if pattern.startswith("!")} == needed


@pytest.mark.parametrize("version", ["1.28", "1.37"])
def test_the_manifests_fit_the_schemas_of_kubernetes(manifests, version):
    assert {kubernetes_validate.validate(m, version, strict=True) for m in manifests} == {version}
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(manifests[0] | {"specs": {}}, version, strict=True)


def test_every_selector_finds_its_pods(manifests, pods):
    def selected(manifest):
        selector = manifest["spec"]["selector"]
        wanted = selector.get("matchLabels", selector).items()
        return [name for name, pod in pods.items() if wanted <= pod["metadata"]["labels"].items()]

    for manifest in manifests:
        if manifest["kind"] in ("Deployment", "Service", "PodDisruptionBudget"):
            assert selected(manifest) == [manifest["metadata"]["name"].removeprefix("tunery-")]


def test_pods_are_restricted_and_workers_have_their_resources_to_themselves(pods):
    assert set(pods) == {"api", "worker-cpu", "worker-gpu"}
    for name, pod in pods.items():
        (container,) = pod["spec"]["containers"]
        context = pod["spec"]["securityContext"] | container["securityContext"]
        assert f"{context['runAsUser']}:{context['runAsGroup']}" == instructions(stage_of(container))["USER"]
        assert context["runAsNonRoot"] and context["readOnlyRootFilesystem"]
        assert not context["allowPrivilegeEscalation"] and context["capabilities"] == {"drop": ["ALL"]}
        assert context["seccompProfile"] == {"type": "RuntimeDefault"}
        assert [mount["mountPath"] for mount in container["volumeMounts"]] == ["/tmp"]
        if name != "api":
            limits = container["resources"]["limits"]
            assert container["resources"]["requests"] == limits and limits["cpu"].isdigit()
            assert ("nvidia.com/gpu" in limits) == (name == "worker-gpu")


def stage_of(container):
    return re.search(r"/tunery-(\w+):", container["image"])[1]


@dataclass(frozen=True)
class Container:
    command: list[str]
    env: dict[str, str]
    # Each is a command, or a URL that is asked for.
    checks: list[list[str] | str]

    def passes(self):
        return [
            httpx.get(check, trust_env=False).is_success
            if isinstance(check, str)
            else shell(check, self.env).returncode == 0
            for check in self.checks
        ]

    @contextlib.contextmanager
    def running(self, log):
        """Yields a way to wait until it is healthy. It must end well on SIGTERM."""
        with log.open("w") as file:
            variables = {"PATH": PATH, **NO_GPU, **self.env}
            process = subprocess.Popen(self.command, env=variables, cwd=log.parent, stdout=file, stderr=file)

        def healthy():
            assert process.poll() is None, log.read_text()
            return all(self.passes())

        try:
            yield lambda: wait_until(healthy, 120, ignoring=[httpx.TransportError])
        finally:
            process.terminate()
            try:
                process.wait(30)
            finally:
                process.kill()
        assert process.returncode in (0, -signal.SIGTERM), log.read_text()


def at_port(words, usual, port):
    return [re.sub(rf"\b{usual}\b", str(port), word).replace("0.0.0.0", "127.0.0.1") for word in words]


@pytest.fixture
def urls(services, postgresql_url, tmp_path):
    """Compose's own, moved to loopback. Redis runs by Compose's command, so it asks for the password."""
    given, port = services["api"]["environment"], free_port()
    database, queue = urlsplit(given["TUNERY_DATABASE_URL"]), urlsplit(given["TUNERY_REDIS_URL"])
    postgres, redis = services[database.hostname], services[queue.hostname]
    made = [postgres["environment"][f"POSTGRES_{part}"] for part in ("USER", "PASSWORD", "DB")]
    assert [database.username, database.password, database.path[1:]] == made
    ours = urlsplit(postgresql_url)
    output_of(postgres["healthcheck"]["test"][1:], env={"PGPORT": str(ours.port)})
    command = [
        *(word.replace("$$", "$") for word in redis["command"]),
        "--bind",
        "127.0.0.1",
        "--port",
        str(port),
    ]
    check = at_port(redis["healthcheck"]["test"][1:], queue.port, port)
    with Container(command, redis["environment"], [check]).running(tmp_path / "redis.log") as until_healthy:
        until_healthy()
        assert Container(command, {}, [check]).passes() == [False]
        yield {
            database.geturl(): postgresql_url.replace("@", f":{database.password}@"),
            queue.geturl(): queue.geturl().replace(f"@redis:{queue.port}", f"@127.0.0.1:{port}"),
        }


@pytest.fixture
def compose(services, urls):
    def container(name, port):
        service = services[name]
        command = [*entrypoint(service["build"]["target"]), *at_port(service["command"], 8000, port)]
        env = {variable: urls.get(value, value) for variable, value in service["environment"].items()}
        return Container(command, env, [at_port(service["healthcheck"]["test"][1:], 8000, port)])

    return container


@pytest.fixture
def kubernetes(pods, urls, secrets):
    stored = dict(zip(("database-url", "redis-url"), urls.values(), strict=True))
    stored["admin-token"] = secrets["TUNERY_ADMIN_TOKEN"]

    def container(name, port):
        (spec,) = pods[name]["spec"]["containers"]
        ports = {named["name"]: named["containerPort"] for named in spec.get("ports", [])}

        def check(probe):
            if "exec" in probe:
                return probe["exec"]["command"]
            assert ports[probe["httpGet"]["port"]] == 8000
            return f"http://127.0.0.1:{port}{probe['httpGet']['path']}"

        env = {
            v["name"]: v.get("value") or stored[v["valueFrom"]["secretKeyRef"]["key"]] for v in spec["env"]
        }
        checks = [check(probe) for field, probe in spec.items() if field.endswith("Probe")]
        distinct = list({str(one): one for one in checks}.values())
        return Container([*entrypoint(stage_of(spec)), *at_port(spec["args"], 8000, port)], env, distinct)

    return container


@pytest.fixture
def gke(tmp_path):
    """The worker image's search path, moved to a root that has a driver where GKE mounts it."""
    root = tmp_path / "root"
    folder = root / "usr/local/nvidia/lib64"
    standin.environment(folder)
    (folder / "libcuda.so.1").rename(folder / "libcuda.so.580.1")
    (folder / "libcuda.so.1").symlink_to("libcuda.so.580.1")
    variable, _, path = instructions("worker")["ENV"].partition("=")
    return folder, {variable: os.pathsep.join(f"{root}{entry}" for entry in path.split(":"))}


@pytest.mark.thorough
def test_a_gpu_worker_finds_the_driver_where_gke_mounts_it(gke, pods, postgresql_url, redis_url, tmp_path):
    (spec,) = pods["worker-gpu"]["spec"]["containers"]
    env = gke[1] | {variable["name"]: variable.get("value") for variable in spec["env"]}
    env |= {"TUNERY_DATABASE_URL": postgresql_url, "TUNERY_REDIS_URL": redis_url, "CUDA_VISIBLE_DEVICES": "0"}
    worker = Container([*entrypoint("worker"), *spec["args"]], env, [spec["startupProbe"]["exec"]["command"]])
    with worker.running(tmp_path / "worker.log") as until_healthy:
        until_healthy()
        listed = json.loads(output_of(["tunery", "workers", "--json"], env=env))
    assert listed["device"].startswith("stand-in") and "files" in listed["confinement"]


def test_a_confined_child_may_load_the_drivers_other_libraries_later(gke, monkeypatch):
    folder, variables = gke
    shutil.copy(folder / "libcuda.so.1", folder / "libnvidia-ptxjitcompiler.so.580.1")
    (folder / "libnvidia-ptxjitcompiler.so.1").symlink_to("libnvidia-ptxjitcompiler.so.580.1")
    monkeypatch.setenv("LD_LIBRARY_PATH", variables["LD_LIBRARY_PATH"])
    codes = ["ctypes.CDLL('libnvidia-ptxjitcompiler.so.1')", f"open({str(folder / 'standin.json')!r})"]
    with contextlib.closing(Sandbox("tests.support.intruder", 1 << 30)) as child:
        assert [child.call(DO, Text(text=code), 30).text for code in codes] == ["done", "EACCES"]


@pytest.mark.parametrize("platform", ["compose", "kubernetes"])
@pytest.mark.every(2)
def test_the_deployed_commands_tune_a_script(platform, request, secrets, tmp_path):
    container, port = request.getfixturevalue(platform), free_port()
    api, worker, gpu = (container(name, port) for name in ("api", "worker-cpu", "worker-gpu"))
    logs = [tmp_path / "api.log", tmp_path / "worker.log"]
    with (
        api.running(logs[0]) as until_api_is_healthy,
        worker.running(logs[1]) as until_worker_is_healthy,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=200) as client,
    ):
        cardless = shell(gpu.command, gpu.env)
        until_api_is_healthy()
        until_worker_is_healthy()
        request = {"script": (ROOT / "tests/workloads/check/sum_rows.py").read_text(), "trials": 1}
        assert client.post("/v1/jobs", json=request).status_code == 401
        client.headers["Authorization"] = f"Bearer {secrets['TUNERY_ADMIN_TOKEN']}"
        posted = client.post("/v1/jobs", json=request).raise_for_status()
        job = client.get(posted.headers["Location"], params={"wait": 180}).json()
    assert worker.passes() == [False]
    assert (job["status"], job["sender"], job["best"]["verified_on"]) == ("succeeded", "admin", "device")
    for log in logs:
        assert job["id"] in {json.loads(line).get("job") for line in log.read_text().splitlines()}
        assert not any(secret in log.read_text() for secret in secrets.values())
    # Given no card, it must not turn into a CPU worker.
    assert cardless.returncode and "no GPU fits" in cardless.stderr
