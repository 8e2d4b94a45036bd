from tests.budgets.conftest import priced, priced_server  # noqa: F401 - these tests use the same gateway
