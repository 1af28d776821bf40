import pytest


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """A function that returns the directory of camvid's C export at size 64. It caches each."""
    from eadnet.export.c import export_c

    directories = {}

    def export(target=None, precision="auto"):
        if (target, precision) not in directories:
            directory = tmp_path_factory.mktemp("c") / "library"
            export_c("camvid", directory, target=target, size=64, precision=precision)
            directories[target, precision] = directory
        return directories[target, precision]

    return export
