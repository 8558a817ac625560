from tests.contract.conftest import always_due, quiet_and_small  # noqa: F401
