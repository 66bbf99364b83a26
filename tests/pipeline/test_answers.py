import json

import pytest

from assay import layout
from assay.config import Config
from assay.errors import AssayError
from assay.pipeline import STAGES
from assay.pipeline.preflight import check_texts

from project import Project
from tiny import TEXT


def test_a_file_of_prompts_is_checked_first_and_an_edit_reruns_the_answers(tmp_path):
    variants = {"v": {"runtime": "onnxruntime", "precision": "fp32"}}
    file = tmp_path / "tickets.jsonl"
    config = Config(models={"m": "a/b"}, variants=variants, answers={"prompts": str(file)})
    with pytest.raises(AssayError, match=r"c\.yaml: answers\.prompts: there is no file"):
        check_texts(config, "c.yaml")
    keyed, way = [], {"model": "m", "variant": "v", "device": "cpu", "settings": "default"}
    for content in ('"one"', '"three"', '{"prompt": "one", "label": 1}'):
        file.write_text(content)
        keyed.append(STAGES[layout.ANSWERS](config, way).settings())
    assert keyed[0] == keyed[2] != keyed[1]


@pytest.mark.slow
def test_the_page_shows_a_files_prompts(builds, tmp_path):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Refund?"}]
    rows = [{"body": "Where is my order?"}, {"body": ""}, {"body": chat}]
    (file := tmp_path / "tickets.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
    config = {
        "models": {"m": str(builds.source)},
        "variants": {"v": {"runtime": "onnxruntime", "precision": "fp32"}},
        "parity": {"text": "text.txt", "tokens": 32, "length": 32},
        "benchmark": {"batch": 1, "sequence": 8, "new_tokens": 2, "runs": 1},
        "answers": {"prompts": str(file), "column": "body", "new_tokens": 4},
    }
    project = Project(tmp_path, config)
    assert project.run("results/report.html").code == 0
    page = project.read("report.html")
    assert ">Where is my order?<" in page
    assert ">system: Be brief.\nuser: Refund?<" in page
    assert ("No answer" in page, str(file) in page) == (False, False)
    file.write_text(json.dumps({"body": "Edited"}))
    started = project.run("results/report.html").started
    assert (started["answers"], started["parity"]) == (1, 0)
    assert ">Edited<" in project.read("report.html")
