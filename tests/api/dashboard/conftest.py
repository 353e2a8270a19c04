import pytest

from tests.support.chromium import launched, tab
from tests.support.pages import Browser


@pytest.fixture
def browser(db, own_account):
    return Browser(db)


@pytest.fixture(scope="module")
def chromium():
    with launched() as running:
        yield running


@pytest.fixture
def page(chromium, site):
    with tab(chromium, site.url) as opened:
        yield opened
