"""What a wheel would hold."""

import configparser
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_every_file_of_the_package_is_shipped():
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg")
    files = {
        path for path in (ROOT / "cnn_raw").rglob("*.*") if path.suffix != ".pyc" and path.name[0] != "."
    }
    modules = {path for path in files if path.suffix == ".py" and (path.parent / "__init__.py").exists()}
    listed = config["options.package_data"].items()
    data = {path for package, pattern in listed for path in ROOT.joinpath(*package.split(".")).glob(pattern)}
    assert files == modules | data
