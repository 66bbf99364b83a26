import csv
import json

import pytest

from assay.config.sections import AnswersSection
from assay.errors import AssayError
from assay.sources.documents import read_prompts, report_prompts

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]


@pytest.fixture(autouse=True)
def _empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def rows_of(tmp_path):
    def read(name, content, column=None):
        (tmp_path / name).write_text(content)
        rows = list(read_prompts(tmp_path / name, column))
        assert [row.number for row in rows] == list(range(1, len(rows) + 1))
        return [(row.prompt, row.others) for row in rows]

    return read


@pytest.mark.parametrize(
    "content",
    [
        'label,prompt\na,one\n\nb,\n,\nc,"two\n\nlines"\nd\ne, \n,\n\n\n',
        'prompt\none\n""\n\ntwo\n\n',
    ],
)
def test_a_csv_has_the_rows_that_pythons_reader_finds(rows_of, content):
    expected = csv.DictReader(content.splitlines(keepends=True))
    assert rows_of("a.csv", content) == [
        ((row.pop("prompt") or "").strip() or None, row) for row in expected
    ]


def test_the_index_that_pandas_writes_is_a_column(rows_of):
    assert rows_of("a.csv", ",prompt,\n0,one,\n") == [("one", {"Unnamed: 0": "0"})]


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_each_way_for_json_to_be_blank(rows_of, name):
    blank = [{"id": 1}, {}, None, {"prompt": None}, {"prompt": float("nan")}, {"prompt": []}, " "]
    rows = [*blank, {"prompt": [{"role": "user", "content": ""}]}, {"Prompt": CHAT, "id": 2}, "a"]
    content = json.dumps(rows) if name == "a.json" else "\n\n".join(map(json.dumps, rows))
    assert rows_of(name, content) == [
        (None, {"id": 1}),
        *[(None, {})] * 7,
        (CHAT, {"id": 2}),
        ("a", {}),
    ]


def test_a_plain_texts_rows_are_its_lines(rows_of):
    rows = rows_of("a.txt", "\n one \n \ntwo\n\n \n")
    assert [prompt for prompt, _ in rows] == [None, " one", None, "two"]


@pytest.mark.parametrize(
    ("name", "content", "column", "message"),
    [
        ("a.txt", "\n \n", None, "holds no prompt"),
        ("a.txt", "a\0", None, "is not plain text"),
        ("a.csv", "id,prompt\n1,\n", None, "holds no prompt"),
        ("a.csv", "id,body\n1,a\n", None, "line 2: no column is named prompt"),
        ("a.csv", "id,body\n1,a\n", "bdy", "Did you mean body"),
        ("a.jsonl", '{"prompt": "a"}\n{"text": "b"}', None, "line 2: there is no column 'prompt'"),
    ],
)
def test_a_file_with_no_prompts_to_read(rows_of, name, content, column, message):
    with pytest.raises(AssayError, match=message):
        rows_of(name, content, column)


@pytest.mark.parametrize("name", ["t.jsonl", "my tickets.JSONL"])
def test_the_reports_prompts_come_from_files(tmp_path, name):
    rows = [{"body": "one"}, {"body": ""}, {"body": CHAT}, {"body": "one"}]
    (tmp_path / name).write_text("\n".join(map(json.dumps, rows)))
    for prompts in (name, [name], str(tmp_path / name)):
        answers = AnswersSection(prompts=prompts, column="body")
        assert report_prompts(answers) == ["one", CHAT]
        assert AnswersSection(**answers.model_dump()) == answers
    (tmp_path / name).write_text('"edited"')
    (tmp_path / "questions").write_text("a\nb\n")
    assert report_prompts(AnswersSection(prompts=["Hi", name, "questions"])) == [
        "Hi",
        "edited",
        "a",
        "b",
    ]


@pytest.mark.parametrize(
    "prompts",
    [
        *("t.jsonl", ["t.csv.gz"], "my tickets.txt", ["Hi", "./my tickets.parquet"]),
        *("data/prompts", "tickets/", "t.arrow", "t.jsonl.zst", "hf://datasets/a/b", ".."),
    ],
)
def test_a_missing_file_is_never_a_prompt(prompts):
    with pytest.raises(AssayError, match="there is no file"):
        report_prompts(AnswersSection(prompts=prompts))


def test_a_sentence_may_end_in_a_files_name():
    prompts = ["Write a package.json", "x" * 5000, "Explain config.json.", "1/2?", "3.14", "是/否"]
    prompts += ["<b>Hi</b>", "and/or."]
    assert report_prompts(AnswersSection(prompts=prompts)) == prompts
    with pytest.raises(ValueError, match="prompts names no file"):
        AnswersSection(prompts=prompts, column="body")


def test_too_many_prompts_for_a_page_are_refused_unread(tmp_path):
    (tmp_path / "a.txt").write_text("".join(f"{n}\n" for n in range(1000)))
    assert len(report_prompts(AnswersSection(prompts="a.txt"))) == 1000
    (tmp_path / "a.txt").write_bytes(b"a\n" * 100_000 + b"\xff")
    with pytest.raises(AssayError, match="has over 1,000 prompts"):
        report_prompts(AnswersSection(prompts="a.txt"))
