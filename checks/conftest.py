import pytest

from tests.helpers import write_pictures


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    names = [f"{label}/{number}.png" for label in ("cat", "dog") for number in range(10)]
    return write_pictures(tmp_path_factory.mktemp("photos"), names)
