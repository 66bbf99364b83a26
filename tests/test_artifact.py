import pytest

from assay import artifact
from assay.errors import AssayError, describe
from assay.records import MANIFEST, Manifest


def manifest(**fields):
    return Manifest(kind="test", source="m", revision=None, **fields)


def test_a_failed_write_leaves_the_earlier_artifact(tmp_path):
    def write(text, fail):
        with artifact.create(tmp_path / "a", manifest()) as folder:
            (folder / "file").write_text(text)
            if fail:
                raise OSError("disk full")

    write("first", fail=False)
    with pytest.raises(OSError, match="disk full"):
        write("second", fail=True)
    assert [path.name for path in tmp_path.iterdir()] == ["a"]
    assert (tmp_path / "a" / "file").read_text() == "first"
    artifact.verify(tmp_path / "a")


def test_a_description_is_one_line_without_secrets():
    error = OSError(f"hf_{'a' * 34}\nBearer abc at https://me:pw@hub.example/x")
    assert describe(error) == "OSError: *** Bearer *** at https://***@hub.example/x"


def test_links_survive_a_move_of_the_project(tmp_path, monkeypatch):
    project = tmp_path / "project"
    (project / "results").mkdir(parents=True)
    monkeypatch.chdir(project)
    for target in (project / "inside", tmp_path / "outside"):
        target.write_text(target.name)
        artifact.link(target, project / "results" / target.name)
    (tmp_path / "deeper").mkdir()
    moved = project.rename(tmp_path / "deeper" / "moved")
    assert {path.read_text() for path in (moved / "results").iterdir()} == {"inside", "outside"}


@pytest.mark.parametrize("edit", [('"files"', '"filed"'), ('"bits": 4', '"bits": 8')])
def test_a_manifest_may_be_saved_again_but_not_changed(tmp_path, edit):
    with artifact.create(tmp_path / "a", manifest(settings={"bits": 4, "sizes": {2: (1, 0.5)}})):
        path = tmp_path / "a" / MANIFEST
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    artifact.verify(path.parent)
    path.write_text(path.read_text().replace(*edit))
    with pytest.raises(AssayError, match=r"manifest.json is missing or has changed .* Run the"):
        artifact.verify(path.parent)
