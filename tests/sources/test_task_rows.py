import json
from collections import Counter

import pandas as pd
import pytest
from pydantic import ValidationError

from assay.config import Config
from assay.config.tasks import TaskSection
from assay.errors import AssayError
from assay.pipeline.preflight import check_local
from assay.sources import task_rows
from assay.sources.task_rows import read_questions

from tiny import ROOT

TASK = {"prompt": "T: {text}", "answer": "label", "choices": ["billing", "bug"]}
CLEAN = "text,label\nPaid twice,billing\nIt crashes,bug\n"


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(content, name="t.csv", **keys):
    with open(name, "w", encoding="utf-8", newline="") as file:  # noqa: PTH123
        file.write(content)
    return read_questions(TaskSection(**TASK | {"data": name} | keys))


def pairs(questions):
    return [(one.prompt, *one.answers) for one in questions]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.csv", CLEAN),
        ("t.csv", "\ufeffTickets\r\n\r\nLabel;Text\r\nBILLING ;Paid twice\r\n;\r\nBug;It crashes"),
        ("t.csv", CLEAN.replace("bug", "\uff42\uff55\uff47")),
        ("t.tsv", CLEAN.replace(",", "\t")),
        ("t.jsonl", '{"text":"Paid twice","label":0}\n\n{"text":"It crashes","label":1.0}'),
        ("t.json", '[{"text":"Paid twice","label":"A"},{"text":"It crashes","label":"b"}]'),
        ("t.csv", "text,label\nPaid twice,1\nIt crashes,2\n"),
    ],
)
def test_each_way_to_write_a_table(name, content):
    expected = [("T: Paid twice", "billing"), ("T: It crashes", "bug")]
    assert pairs(read(content, name).scored) == expected


def test_choices_from_columns_and_from_a_list():
    rows = [{"q": "x", "a": "1", "b": "0", "all": ["1", "0"], "label": 0}]
    rows.append({"q": "y", "a": "up", "b": "down", "all": ["up", "down"], "label": 1})
    pd.DataFrame(rows).to_parquet("t.parquet")
    for choices in (["{a}", {"b": None}], "all"):
        task = TaskSection(data="t.parquet", prompt="{q}", answer="label", choices=choices)
        found = [(one.choices, *one.answers) for one in read_questions(task).scored]
        assert found == [(("1", "0"), "1"), (("up", "down"), "down")]


def test_a_cell_is_only_text():
    row = {"text": "{label} {0.__class__}", "a.b": 7, "label": "bug"}
    (found,) = read(json.dumps(row), "t.jsonl", prompt="{{{text}}} {a.b}").scored
    assert found.prompt == "{{label} {0.__class__}} 7"


def test_shots_and_a_limit_on_a_sorted_table():
    lines = [f"{n},{'billing' if n < 50 else 'bug'}" for n in (*range(100), 0)]
    shots, scored = read("\n".join(["text,label", *lines]), shots=3)
    assert pairs(shots) == [("T: 0", "billing"), ("T: 50", "bug"), ("T: 1", "billing")]
    assert len(scored) == 97
    assert not set(pairs(shots)) & set(pairs(scored))
    few, more = (read_questions(TaskSection(**TASK, data="t.csv", limit=n))[1] for n in (20, 40))
    assert (len(few), len({one.answers for one in few}), set(few) < set(more)) == (20, 2, True)


@pytest.mark.parametrize(
    ("content", "keys", "message"),
    [
        (CLEAN, {"data": "gone.csv"}, "data: there is no file gone.csv"),
        (CLEAN, {"data": "results/t.csv"}, "data: results/t.csv lies in results/"),
        (CLEAN, {"data": __file__}, "data: .* is no table"),
        (
            CLEAN,
            {"prompt": "{txt}"},
            "prompt: t.csv: line 2 has no column 'txt'. Did you mean text",
        ),
        (CLEAN, {"prompt": "{text.__class__}"}, "prompt: .* no column 'text.__class__'"),
        (CLEAN, {"prompt": "{text} {label}"}, "prompt: {label} gives the answer away"),
        (CLEAN, {"answer": "topic"}, "answer: .* no column 'topic'"),
        (CLEAN, {"choices": "text"}, "choices: t.csv: line 2 has no list in text"),
        (CLEAN, {"shots": 2}, "shots: they take all"),
        (CLEAN + "Hi,sales\n", {}, "answer: t.csv: line 4 has the label 'sales', which is not"),
        (CLEAN + "Hi,\n", {}, "answer: t.csv: line 4 has a blank label"),
        (CLEAN + ",bug\n", {}, "prompt: t.csv: line 4 has nothing"),
        (CLEAN * 3, {}, "data: t.csv has over 5 rows"),
        ("text,label\nHi,1\n", {}, "answer: .* from 0 or from 1"),
        ("text,label\n", {}, "data: t.csv has no rows"),
    ],
)
def test_a_fault_is_found_before_any_job(content, keys, message, tmp_path, monkeypatch):
    monkeypatch.setattr(task_rows, "MOST_ROWS", 5)
    (tmp_path / "t.csv").write_text(content)
    config = Config(models={"m": "a/b"}, goal={}, tasks={"t": TASK | {"data": "t.csv"} | keys})
    with pytest.raises(AssayError, match=rf"^c\.yaml: tasks\.t\.{message}"):
        check_local(config, "c.yaml")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"data": None}, "Name a table, or set lm_eval"),
        ({"lm_eval": "piqa"}, "Leave data out"),
        ({"metric": "acc"}, "Leave metric out"),
        ({"prompt": "Topic:"}, "needs a column"),
        ({"answer": None}, "Name the column"),
        ({"match": "exact"}, "Leave match out"),
        ({"choices": ["bug", "Bug"]}, "none twice"),
    ],
)
def test_keys_that_do_not_go_together(keys, message):
    with pytest.raises(ValidationError, match=message):
        TaskSection(**TASK | {"data": "t.csv"} | keys)


def test_the_example_is_balanced():
    _, rows = read_questions(TaskSection(**TASK, data=str(ROOT / "examples" / "tickets.csv")))
    assert Counter(label for _, label in set(pairs(rows))) == {"billing": 100, "bug": 100}
