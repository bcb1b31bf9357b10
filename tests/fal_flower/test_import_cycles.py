"""import-linter's contracts overlook imports for types alone, and those can hide a cycle."""

import grimp
import pytest


@pytest.fixture(scope="module")
def imports():
    return grimp.build_graph("fal_flower", exclude_type_checking_imports=False, cache_dir=None)


@pytest.mark.parametrize("package", ["config", "data.readers", "data.readers.tables"])
def test_a_packages_modules_import_each_other_one_way(imports, package):
    assert imports.nominate_cycle_breakers(f"fal_flower.{package}") == set()
