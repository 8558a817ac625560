import contextlib

import pytest

from tests.cluster.flavors import EXTREMES
from tests.rig.cluster import FLAVORS, Cluster
from tests.rig.images import RUNTIMES
from tests.rig.selection import full_except
from tests.rig.tools import HAVE_PYXIS, need


@pytest.fixture
def start_cluster():
    """Start clusters, with the arguments of `Cluster`, that last until the test ends."""
    with contextlib.ExitStack() as stack:
        yield lambda flavor=FLAVORS[0], **options: stack.enter_context(Cluster(flavor, **options))


@pytest.fixture
def cluster(start_cluster):
    return start_cluster()


@pytest.fixture(params=full_except(FLAVORS, *EXTREMES))
def any_cluster(request, start_cluster):
    return start_cluster(request.param)


@pytest.fixture(params=RUNTIMES)
def runtime(request):
    need(request.param != "pyxis" or HAVE_PYXIS, "pyxis and enroot are not installed", optional=True)
    return request.param
