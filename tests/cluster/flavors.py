"""Which flavors of Slurm a test meets in `make test`. In `make test-full` it meets them all."""

import pytest

from tests.rig.cluster import FLAVORS
from tests.rig.selection import full_except

# They differ both in version and in how they track processes.
EXTREMES = (FLAVORS[0], FLAVORS[-1])


def in_ci_on(*flavors):
    """For a test with `any_cluster`, in place of `EXTREMES`."""
    return pytest.mark.parametrize("any_cluster", full_except(FLAVORS, *flavors), indirect=True)
