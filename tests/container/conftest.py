import pytest

from tests.rig.docker import training_image


@pytest.fixture(scope="session")
def docker_image():
    with training_image() as image:
        yield image
