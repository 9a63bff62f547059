"""Random schemas, writes, migrations and restarts. `SEEDS=1..200` picks a range of seeds, `SEEDS=17` one."""

import pytest

from harness.generator import Generator
from harness.parts_generator import PartsGenerator
from harness.play import play
from harness.system import seeds


# Those that sum a change feed meet, between them, every kind of DDL that the generator has.
@pytest.mark.parametrize("seed", seeds(1, 2, 3, 4, 5, 12, 15, 24, 45, 57, 78))
@pytest.mark.long
def test_the_lake_equals_the_source_after_each_random_round(wd, seed):
    print(f"the steps are in {wd.home / 'steps.sql'}")
    play(wd, seed)


@pytest.mark.parametrize("seed", seeds(1, 3, 4, 5, 6))
@pytest.mark.long
def test_so_it_does_with_tenants_and_interrupted_copies(wd, seed):
    print(f"the steps are in {wd.home / 'steps.sql'}")
    play(wd, seed, kind=PartsGenerator)


def test_a_seed_always_gives_the_same_steps():
    def steps(seed):
        generator = Generator(seed)
        return [*generator.setup(), *generator.round(), *generator.round()]

    assert steps(1) == steps(1) != steps(2)
