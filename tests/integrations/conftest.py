import pytest

from tests.integrations.ranks import Ranks


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    yield (started := Ranks(tmp_path_factory))
    started.close()
