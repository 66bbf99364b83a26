import json

import pytest

from assay.errors import AssayError
from assay.records import (
    MANIFEST,
    FailedRecord,
    Manifest,
    ParityRecord,
    Record,
    SkippedRecord,
    VariantManifest,
)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        *((text, "damaged. Run the workflow again") for text in ("", "[]", "{}")),
        ('{"format_version": 1, "figures": 3}', "damaged. Run the workflow again"),
        ('{"format_version": 9}', "Upgrade"),
    ],
)
def test_unreadable_records(tmp_path, content, message):
    (tmp_path / "record.json").write_text(content)
    with pytest.raises(AssayError, match=message):
        ParityRecord.read(tmp_path / "record.json")


def test_a_manifest_that_is_stamped_keeps_the_fields_of_an_unknown_runtime(tmp_path):
    settings = {"runtime": "toy", "precision": "int4", "tile": [2, None]}
    VariantManifest(source="m", revision=None, settings=settings, kernel=None).write(tmp_path)
    before = json.loads((tmp_path / MANIFEST).read_bytes())
    assert (before["settings"], before["revision"], before["kernel"]) == (settings, None, None)
    assert not {"key", "notes", "tokenizer"} & before.keys()

    manifest = Manifest.read(tmp_path)
    manifest.key = "abc"
    manifest.write(tmp_path)
    after = json.loads((tmp_path / MANIFEST).read_bytes())
    assert after == before | {"key": "abc", "checksum": after["checksum"]}
    assert Manifest.is_intact(tmp_path)


@pytest.mark.parametrize("record", [FailedRecord(error="x"), SkippedRecord(skipped="x")])
def test_what_stands_in_a_results_place_is_read_as_such(tmp_path, record):
    record.write(tmp_path / "r.json")
    assert ParityRecord.outcome(tmp_path / "r.json") == record


def test_a_record_holds_the_name_of_an_options_path(tmp_path):
    Record(runtime_settings={"CACHE_DIR": "/a/b/cache"}).write(tmp_path / "r.json")
    assert Record.read(tmp_path / "r.json").runtime_settings == {"CACHE_DIR": "cache"}
