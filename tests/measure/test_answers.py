import json

import pytest

import assay
from assay.artifact import read_record
from assay.config import Config, Settings
from assay.errors import AssayError
from assay.measure import answers
from assay.measure.answers import write_answers
from assay.pipeline.preflight import check_texts
from assay.report.grid import answering
from assay.report.page import replies
from assay.workflow.specs import Specs

from project import Project
from tiny import TEXT


def test_a_long_prompt_costs_its_own_answer_and_a_rolled_cache_is_told(
    builds, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    prompts = ["Hi", "word " * 200, "word " * 12]
    variants = {"v": {"runtime": "onnxruntime", "precision": "fp32"}}
    config = Config(models={"m": "a/b"}, variants=variants, answers={"prompts": prompts})
    static = builds.variant("onnxruntime", "fp32", static={"context": 64, "window": 16})
    asked, output = config.answers.prompts, answering(config)[0].answers
    write_answers(static, builds.source, asked, 8, "cpu", 1, Settings(), output)
    (short,), (long,), (rolled,) = replies(config, {})["m"].values()
    assert (short.problem, "rolled" in short.remark, "rolled" in rolled.remark) == ("", False, True)
    assert "tokens exceed the model's context of" in long.problem


def test_the_cache_holds_what_is_fed_and_no_more(builds, tmp_path, monkeypatch):
    folder, capacities, usual = builds.variant("onnxruntime", "fp32"), [], answers.open_session
    monkeypatch.setattr(
        answers, "open_session", lambda at, own: capacities.append(own.capacity) or usual(at, own)
    )
    chat = [{"role": "system", "content": "</s>"}, {"role": "user", "content": "Hi"}]
    prompts = ["Hi", "x" * 100_000, chat]
    write_answers(folder, builds.source, prompts, 8, "cpu", 1, Settings(), tmp_path / "a.json")
    _, long, last = read_record(tmp_path / "a.json")["answers"]
    expected = assay.load(folder).generate(chat, assay.Options(max_new_tokens=8))
    assert (last["prompt"], last["text"], last["finish"]) == (chat, expected.text, "length")
    assert (capacities, "context of 128" in long["skipped"]) == ([11 + 7], True)


def test_a_file_of_prompts_is_checked_first_and_an_edit_reruns_the_answers(tmp_path):
    variants = {"v": {"runtime": "onnxruntime", "precision": "fp32"}}
    file = tmp_path / "tickets.jsonl"
    config = Config(models={"m": "a/b"}, variants=variants, answers={"prompts": str(file)})
    with pytest.raises(AssayError, match=r"c\.yaml: answers\.prompts: there is no file"):
        check_texts(config, "c.yaml")
    specs = []
    for content in ('"one"', '"three"', '{"prompt": "one", "label": 1}'):
        file.write_text(content)
        specs.append(Specs(config, tmp_path).answers("m", "v", "cpu", "default"))
    assert specs[0] == specs[2] != specs[1]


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
