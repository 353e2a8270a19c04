import pytest

from tunery_backends import cuda
from tunery_backends.targets import choose_device, device_to_emulate, local_devices
from tunery_backends.tvm_target import describe_target
from tunery_core.cuda.cards import Card
from tunery_core.devices import Roster, cpu_device, local_cpu
from tunery_core.errors import BadInput
from tunery_core.gpus import card_device, catalogue, catalogue_device
from tunery_core.shapes import parse_shape

XEON = cpu_device("Intel(R) Xeon(R) Gold 6338 CPU", "avx512", 32)
RYZEN = cpu_device("AMD Ryzen 9 5950X 16-Core Processor", "avx2", 16)
BOTH = [XEON, RYZEN]


def roster(known, live):
    return Roster(known, {device.name for device in live})


def card(listed, model, **changes):
    return catalogue()[listed].model_copy(update={"model": model, "family": None, **changes})


CARDS = [card("a100", "NVIDIA A100 80GB PCIe"), card("l40s", "NVIDIA L4", memory_gb=23)]
A100, L4 = map(card_device, CARDS)
FLEET = [XEON, A100, L4, catalogue_device("h100", emulated=True)]


@pytest.fixture
def plug_in(monkeypatch):
    def plug_in(*gpus):
        cards = [Card(ordinal, f"GPU-{ordinal}", gpu) for ordinal, gpu in enumerate(gpus)]
        monkeypatch.setattr(cuda, "local_cards", lambda: cards)
        monkeypatch.setattr(cuda, "why_no_card", lambda: "" if cards else "there is no driver")
        monkeypatch.setattr(cuda, "has_gpu", lambda: bool(cards))

    return plug_in


def here(target):
    return local_devices(target, 3, describe_target)


def emulated(target, known):
    return device_to_emulate(
        target, lambda t: choose_device(t, roster(known, known), describe_target), describe_target
    )


def test_a_cpu_is_its_model_instructions_and_threads():
    assert XEON.name == "intel-xeon-gold-6338-avx512-32t"
    assert local_cpu(1).name != local_cpu(2).name


@pytest.mark.parametrize(
    ("target", "live", "chosen"),
    [
        ("auto", [XEON], XEON),
        ("cpu", [RYZEN], RYZEN),
        (XEON.name, [RYZEN], XEON),
        ({"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": "haswell"}, BOTH, RYZEN),
        ('{"kind": "llvm", "num-cores": 32}', BOTH, XEON),
    ],
)
def test_a_target_means_one_of_the_servers_devices(target, live, chosen):
    assert choose_device(target, roster(BOTH, live), describe_target) == chosen


@pytest.mark.parametrize(
    ("target", "known", "cause"),
    [
        ("cpu", BOTH, f"several devices fit .* {RYZEN.name}, {XEON.name}"),
        ("auto", [], "tunery worker"),
        ("h100", FLEET, "no worker of this server fits .*TUNERY_SERVER.*--emulate.*target cpu"),
        ("nvidia/nvidia-a100", BOTH, "no worker of this server fits .*--emulate"),
        ("h100-emulated", FLEET, "not a real device; add --emulate"),
        ("cuda", FLEET, f"several devices fit .* {A100.name}, {L4.name}[.] "),
        ("cpuu", BOTH, "unknown target.*like {.kind"),
        ({"kind": "metal"}, BOTH, "no back end for metal"),
        ({"kind": "abacus"}, BOTH, "TVM refuses"),
        ({"kind": "llvm", "mtriple": "aarch64-linux-gnu"}, BOTH, "no worker of this server fits"),
        ({"kind": "llvm", "mtriple": "riscv64-linux-gnu"}, BOTH, "has none of"),
        ("{kind", BOTH, "not valid JSON"),
    ],
)
def test_a_target_is_never_guessed(target, known, cause):
    with pytest.raises(BadInput, match=cause):
        choose_device(target, roster(known, known), describe_target)


@pytest.mark.parametrize(
    ("target", "live", "chosen"),
    [
        ("auto", [XEON, L4], L4),
        ("auto", [XEON], XEON),
        ("cpu", [XEON, L4], XEON),
        ("cuda", [XEON, A100], A100),
        ("A100", [L4], A100),
        ("nvidia/nvidia-a100", [A100, L4], A100),
        ({"kind": "cuda", "arch": "sm_89"}, [A100, L4], L4),
        ({"kind": "cuda"}, [L4], L4),
    ],
)
def test_a_gpu_is_found_by_its_family_or_its_architecture(target, live, chosen):
    assert choose_device(target, roster(FLEET, live), describe_target) == chosen


def test_a_card_that_was_stored_before_its_family_was_listed_answers_to_it():
    stored = A100.model_copy(update={"gpu": A100.gpu.model_copy(update={"family": None})})
    assert choose_device("a100", roster([XEON, stored], []), describe_target) == stored


def test_auto_means_this_machines_gpus_and_else_its_cpu(plug_in):
    plug_in(*CARDS)
    assert [here(t) for t in ("auto", "a100", L4.name, "cpu")] == [[A100, L4], [A100], [L4], [local_cpu(3)]]
    plug_in()
    assert here("auto") == [local_cpu(3)]


@pytest.mark.parametrize(
    ("cards", "target", "why"),
    [
        ([], "cuda", "there is no driver"),
        (CARDS, "h100", f"this machine has only {A100.name}, {L4.name}"),
        ([card("t4", "Tesla V100-SXM2-16GB", arch=70)], "cuda", "older than sm_75"),
    ],
)
def test_a_gpu_never_falls_back_to_this_cpu(plug_in, cards, target, why):
    plug_in(*cards)
    with pytest.raises(BadInput, match=f"{why}.*TUNERY_SERVER.*--emulate.*target cpu"):
        here(target)


def test_a_card_is_of_no_use_without_nvrtc(plug_in, monkeypatch):
    plug_in(*CARDS)
    monkeypatch.setattr(cuda, "nvrtc_version", lambda: None)
    with pytest.raises(BadInput, match=r"NVRTC is missing; install Tunery with its cuda extra.*target cpu"):
        here("cuda")
    assert here("auto") == [local_cpu(3)]


def test_auto_says_why_it_passes_over_a_gpu_that_is_too_old(plug_in, caplog):
    cuda._say_once.cache_clear()
    plug_in(card("t4", "Tesla V100-SXM2-16GB", arch=70))
    assert here("auto") == here("auto") == [local_cpu(3)]
    assert caplog.text.count("older than sm_75") == 1


def test_a_server_whose_gpu_is_unusable_takes_another_gpu_for_auto_but_no_cpu():
    def chosen(target, live):
        return choose_device(target, roster(FLEET, live), describe_target, unusable="its driver is old")

    assert (chosen("auto", [XEON, L4]), chosen("cpu", [XEON])) == (L4, XEON)
    with pytest.raises(BadInput, match=r"its driver is old.*target cpu"):
        chosen("auto", [XEON])


@pytest.mark.parametrize(
    ("target", "name"),
    [
        ("a100", "a100"),
        ("h100-emulated", "h100"),
        ("nvidia/nvidia-h100", "h100"),
        ({"kind": "cuda", "arch": "sm_75"}, "t4"),
        ("auto", L4.name),
        (L4.name, L4.name),
    ],
)
def test_the_gpu_to_emulate_is_the_catalogues_or_else_a_known_one(target, name):
    assert emulated(target, [XEON, L4]).name == f"{name}-emulated"


@pytest.mark.parametrize("target", ["auto", "cpu", "cuda", {"kind": "cuda", "arch": "sm_70"}])
def test_the_gpu_to_emulate_is_never_guessed(target):
    with pytest.raises(BadInput, match="use one of t4, a100"):
        emulated(target, [XEON])


def test_shapes_are_read_as_typed():
    assert parse_shape(["m=1,16, 256", "n = 8,k=2"]) == {"m": [1, 16, 256], "n": [8], "k": [2]}
    for text in ("16", "m=", "m=-1", "m=1.5", "m:4"):
        with pytest.raises(BadInput, match="m=16"):
            parse_shape([text])
