import subprocess
import sys

import assay
from assay.config import Config, Settings
from assay.measure import answers
from assay.measure.answers import write_answers
from assay.records import AnswersRecord
from assay.report.grid import answering
from assay.report.page import replies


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
    _, long, last = AnswersRecord.read(tmp_path / "a.json").answers
    expected = assay.load(folder).generate(chat, assay.Options(max_new_tokens=8))
    assert (last.prompt, last.text, last.finish) == (chat, expected.text, "length")
    assert (capacities, "context of 128" in long.skipped) == ([11 + 7], True)


def test_a_graph_is_checked_and_answers_without_torch(builds, tmp_path):
    code = """
import pathlib, sys
from assay.config import Settings
from assay.measure import answers, parity
source, reference, output, *variants = map(pathlib.Path, sys.argv[1:])
for variant in variants:
    parity.check_parity(variant, reference, "cpu", 1, Settings(), output)
assert not {"torch", "transformers"} & sys.modules.keys()
for variant in variants:
    answers.write_answers(variant, source, ["Hi"], 2, "cpu", 1, Settings(), output)
assert sys.modules.get("torch") is None"""
    variants = [builds.variant(runtime, "int4") for runtime in ("onnxruntime", "openvino")]
    paths = builds.source, builds.reference(), tmp_path / "a.json", *variants
    subprocess.run([sys.executable, "-c", code, *paths], check=True)
    assert AnswersRecord.read(tmp_path / "a.json").answers[0].finish == "length"
