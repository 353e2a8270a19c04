import pytest

from tests.support.pytorch_programs import RandomProgram


@pytest.mark.seeds(one_in=2)
def test_a_random_program_gives_what_pytorch_gives(seed):
    RandomProgram(seed).check()


@pytest.mark.thorough
@pytest.mark.seeds(one_in=2)
def test_a_random_program_is_right_at_other_sizes(seed):
    RandomProgram(seed, dynamic=True).check()


@pytest.mark.thorough
@pytest.mark.seeds(one_in=2)
def test_a_random_program_is_right_when_scheduled(seed):
    RandomProgram(seed + 1000).check(scheduled=True)
