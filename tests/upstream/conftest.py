import pytest


@pytest.fixture(autouse=True)
def official_code(other_peoples_code):
    """Every test here runs the official workloads or the official runner."""
