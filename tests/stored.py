"""Our JSON files as any other tool reads them, so that a test sees their fields' real names."""

import json


def read_record(path):
    return json.loads(path.read_bytes())


def read_manifest(folder):
    return read_record(folder / "manifest.json")
