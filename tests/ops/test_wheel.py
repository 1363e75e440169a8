"""The sdist builds the wheel, and the wheel has every file that the packages read. ops/release_check.py installs it."""

import shutil
import subprocess
import sys
import tarfile
from email import message_from_bytes
from pathlib import Path
from zipfile import ZipFile

import pytest

ROOT = Path(__file__).parents[2]


def build(source: Path, target: str, folder: Path) -> Path:
    command = [sys.executable, "-m", "hatchling", "build", "--target", target, "--directory", str(folder / target)]
    subprocess.run(command, cwd=source, check=True, capture_output=True)
    [built] = (folder / target).iterdir()
    return built


def files_in(folder: Path) -> set[str]:
    found = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return {path.as_posix() for path in found if "__pycache__" not in path.parts}


def packaged(wheel: Path) -> set[str]:
    with ZipFile(wheel) as archive:
        return {name for name in archive.namelist() if ".dist-info/" not in name}


@pytest.fixture(scope="module")
def checkout(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """A copy, with what a checkout that has been used has lying about."""
    copy = tmp_path_factory.mktemp("checkout")
    for name in ("ops", "services", "shared", "tests"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in (".gitignore", "LICENSE", "README.md", "pyproject.toml"):
        shutil.copy(ROOT / name, copy)
    for stray in (".env", "labelled.csv", "ops/.env", "shared/headrace/__pycache__/catalog.pyc"):
        (copy / stray).parent.mkdir(exist_ok=True)
        (copy / stray).write_text("stray")
    return copy


def test_the_sdist_has_nothing_stray_and_builds_a_whole_wheel(checkout: Path, tmp_path: Path) -> None:
    with tarfile.open(build(checkout, "sdist", tmp_path)) as archive:
        for member in archive:
            (path := tmp_path / "unpacked" / member.name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content := archive.extractfile(member).read())
            assert content != b"stray", member.name
    [source] = (tmp_path / "unpacked").iterdir()
    assert files_in(source / "tests") == files_in(checkout / "tests")

    wheel = build(source, "wheel", tmp_path)
    assert packaged(wheel) == files_in(checkout / "shared") | files_in(checkout / "services")
    assert "headrace/py.typed" in packaged(wheel)
    with ZipFile(wheel) as archive:
        about = {name.partition(".dist-info/")[2]: archive.read(name) for name in archive.namelist()}
    assert about["licenses/LICENSE"] == (ROOT / "LICENSE").read_bytes()
    metadata = message_from_bytes(about["METADATA"])
    assert metadata["License-Expression"] == "Apache-2.0"
    plain = [need.partition("<")[0] for need in metadata.get_all("Requires-Dist") if "extra ==" not in need]
    assert plain == ["chardet", "httpx", "msgspec", "narwhals", "rich"]


def test_what_dockerignore_lets_through_builds_a_whole_wheel(checkout: Path, tmp_path: Path) -> None:
    rules = [line for line in (ROOT / ".dockerignore").read_text().splitlines() if not line.startswith("#")]
    assert rules[0] == "*"
    for name in (rule.removeprefix("!") for rule in rules if rule.startswith("!")):
        (target := tmp_path / "context" / name).parent.mkdir(parents=True, exist_ok=True)
        (shutil.copytree if (checkout / name).is_dir() else shutil.copy)(checkout / name, target)
    wheel = build(tmp_path / "context", "wheel", tmp_path)
    assert packaged(wheel) == files_in(checkout / "shared") | files_in(checkout / "services")
