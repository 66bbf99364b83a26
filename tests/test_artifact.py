import pytest

from assay import artifact
from assay.errors import AssayError, describe


def test_a_failed_write_leaves_the_earlier_artifact(tmp_path):
    def write(text, fail):
        with artifact.create(tmp_path / "a", "test") as (folder, _):
            (folder / "file").write_text(text)
            if fail:
                raise OSError("disk full")

    write("first", fail=False)
    with pytest.raises(OSError, match="disk full"):
        write("second", fail=True)
    assert [path.name for path in tmp_path.iterdir()] == ["a"]
    assert (tmp_path / "a" / "file").read_text() == "first"
    artifact.verify(tmp_path / "a")


@pytest.mark.parametrize(
    ("content", "message"),
    [("", "damaged"), ("[]", "damaged"), ("{}", "damaged"), ('{"format_version": 9}', "Upgrade")],
)
def test_unreadable_records(tmp_path, content, message):
    (tmp_path / "record.json").write_text(content)
    with pytest.raises(AssayError, match=message):
        artifact.read_record(tmp_path / "record.json")


def test_a_description_is_one_line_without_secrets():
    error = OSError(f"hf_{'a' * 34}\nBearer abc at https://me:pw@hub.example/x")
    assert describe(error) == "OSError: *** Bearer *** at https://***@hub.example/x"
