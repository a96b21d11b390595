import pytest

from tests.support.forking import forked_converters


@pytest.fixture(scope="module")
def quick_conversions():
    with forked_converters():
        yield
