"""Which cases of a test `make test` runs. The others are marked `full`, and `make test-full` runs them too."""

import pytest


def full(*values, id=None):
    """One case for `parametrize` that only `make test-full` runs."""
    return pytest.param(*values, id=id, marks=pytest.mark.full)


def full_except(cases, *kept):
    """`cases` for `parametrize`, of which `make test` runs only `kept`."""
    cases = list(cases)
    # After a renaming, a test would otherwise leave CI unnoticed.
    assert all(case in cases for case in kept), f"{kept} are not all among {cases}"
    return [case if case in kept else full(*case) if isinstance(case, tuple) else full(case) for case in cases]
