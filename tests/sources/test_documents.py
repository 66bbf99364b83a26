import csv
import gzip
import io
import json
import tracemalloc

import pyarrow as pa
import pytest
from pyarrow import parquet

from assay.errors import AssayError
from assay.sources.documents import read_documents

TEXTS = ['One, "two";\tthree\nfour.', "第二 =1+1", "3"]
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
ROWS = [{"id": n, "Text": text} for n, text in enumerate([TEXTS[0], " ", *TEXTS[1:]])]


def as_csv(delimiter):
    file = io.StringIO()
    rows = [[], ["id", " Text", ""], *(row.values() for row in ROWS), ["", ""], []]
    csv.writer(file, delimiter=delimiter, lineterminator="\n").writerows(rows)
    return file.getvalue()


def as_lines(rows):
    return "\n\n".join(json.dumps(row, ensure_ascii=False) for row in rows) + "\n"


def read(tmp_path, name, content, column=None):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(read_documents(tmp_path / name, column))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", as_lines(ROWS)),
        ("a.JSONL", as_lines(TEXTS)),
        ("a.json", as_lines(ROWS)),
        ("a.json", "\n" + json.dumps(ROWS, indent=1)),
        ("a.csv", as_csv(",")),
        ("a.CSV", as_csv(";")),
        ("a.tsv", as_csv("\t")),
    ],
    ids=lambda value: value[:7],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_table_however_it_was_saved(tmp_path, name, content, encoding):
    saved = content.replace("\n", "\r\n").encode(encoding)
    assert read(tmp_path, name, saved) == TEXTS
    assert read(tmp_path, f"{name}.gz", gzip.compress(saved)) == TEXTS


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('id, text\n1, "a, b"\n2, c\n', ["a, b", "c"]),
        ("id,text\n1, a\n", [" a"]),
        ("sep=|\r\nid|text\r\n1|a, b\r\n", ["a, b"]),
    ],
)
def test_spaces_after_commas_and_excels_first_line(tmp_path, content, expected):
    assert read(tmp_path, "a.csv", content) == expected


@pytest.mark.parametrize(
    "content",
    [
        "text;price, EUR\na, b;1,50\n",
        "price, EUR, net;Text\n1,50;a, b\n",
        'text,"x;y;z"\n"a, b",1\n',
        "text\tprice, EUR; net, gross\na, b\t1\n",
        "id|text\n1|a, b\n",
        'Tickets of May\nid,text\n1,"a, b"\n',
        "Tickets, May;;\nby Ann;;\n;;\nid;text;label\n1;a, b;x\n",
        'Exported,2025\n\nid,text\n1,"a, b"\n',
        'Text,,\nid,text,label\n1,"a, b",x\n',
        'Tickets\n\ntext\n"a, b"\n',
    ],
)
def test_the_names_and_the_rows_decide_how_a_csv_is_split(tmp_path, content):
    assert read(tmp_path, "a.csv", content) == ["a, b"]
    assert read(tmp_path, "a.csv", content.replace("ext", "ale"), "TALE") == ["a, b"]


def test_a_row_that_says_text_is_not_the_line_of_names(tmp_path):
    assert read(tmp_path, "a.csv", "text,kind\na,text\n\ntext,b\n") == ["a", "text"]
    tables = ("id,kind\n1,text\n2,b", ",kind\n0,text\n1,b", "id,kind\n\n1,text\n2,b")
    for content in (*tables, "id,kind\n\na,text\n\nb,c", "Title\ntext\na"):
        with pytest.raises(AssayError, match=r"no column is named text.*any title above"):
            read(tmp_path, "a.csv", content)


@pytest.mark.parametrize("indent", [None, 1])
def test_a_json_list_whose_items_cross_the_blocks_that_are_read(tmp_path, monkeypatch, indent):
    rows = [{"text": f'{n} "水" 🦆\\', "x": [-1.5e-9, None, True, -1e999]} for n in range(30)]
    for block in range(1, 40):
        monkeypatch.setattr("assay.sources.tables._BLOCK", block)
        assert read(tmp_path, "a.json", json.dumps(rows, indent=indent)) == [
            row["text"] for row in rows
        ]


@pytest.mark.parametrize(
    ("name", "start", "repeated"),
    [
        ("a.txt", "", "word\n"),
        ("a.txt", "", "word "),
        ("a.txt.gz", "", "word "),
        ("a.json", "[", '"word", '),
        ("a.json", "[\n", '{"text": "word"},\n'),
        ("a.csv", "text\n", "word\n"),
    ],
)
def test_the_start_of_a_large_file_takes_little_memory(tmp_path, name, start, repeated):
    content = (start + repeated * (8_000_000 // len(repeated))).encode()
    (tmp_path / name).write_bytes(gzip.compress(content, 1) if "gz" in name else content)
    tracemalloc.start()
    first = next(read_documents(tmp_path / name, None, most=4))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (first, peak < 1_000_000) == ("word", True)


@pytest.mark.parametrize(("name", "start"), [("a.jsonl", '"'), ("a.json", '["'), ("a.csv", "")])
def test_a_row_with_no_end_is_refused(tmp_path, name, start):
    with pytest.raises(AssayError, match=r"(line|item) 1 has over 16,777,216 characters"):
        read(tmp_path, name, start + "x" * (2**24 + 9))


def test_parquet_with_texts_or_chats(tmp_path):
    rows = [row | {"chat": CHAT} for row in ROWS] + [{"id": 9}]
    parquet.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert list(read_documents(tmp_path / "a.parquet", None)) == TEXTS
    assert list(read_documents(tmp_path / "a.parquet", "CHAT")) == [CHAT] * 4


def test_chats_in_each_usual_form(tmp_path):
    shared_gpt = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]
    for row in (CHAT, {"messages": CHAT}, {"conversations": shared_gpt}):
        assert read(tmp_path, "a.jsonl", as_lines([row])) == [CHAT]
    assert read(tmp_path, "a.json", as_lines([CHAT, CHAT])) == [CHAT, CHAT]
    cell = json.dumps(CHAT).replace('"', '""')
    assert read(tmp_path, "a.csv", f'Messages\n"{cell}"') == [CHAT]


def test_a_long_cell_and_half_a_surrogate_pair(tmp_path):
    assert read(tmp_path, "a.csv", "text\n" + "x" * 200_000) == ["x" * 200_000]
    assert read(tmp_path, "a.jsonl", r'"a\ud83d"') == ["a?"]


def test_a_file_is_read_only_as_far_as_needed(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(b'"sound"\n' * 10_000 + b"\xff")
    documents = read_documents(tmp_path / "a.jsonl", None)
    assert next(documents) == "sound"
    with pytest.raises(AssayError, match="line 10001 is not UTF-8"):
        list(documents)


@pytest.mark.parametrize(
    ("name", "content", "column", "message"),
    [
        ("a.jsonl", '"a"\n{text: 1}', None, "line 2 is not valid JSON"),
        ("a.jsonl", '{"body": "a"}', None, "line 1: no column is named text .* only 'body'"),
        ("a.jsonl", '{"body": "a"}', "bdy", "no column 'bdy'. Did you mean body?"),
        ("a.jsonl", '{"text": "a"}\n{"body": "b"}', None, "line 2: there is no column 'text'"),
        ("a.jsonl", '{"text": 7}', None, "7 is neither text nor a list of messages"),
        ("a.jsonl", '{"messages": [{"role": "user"}]}', None, "is no message"),
        ("a.csv", "\ntext\nOne, two", None, "line 3 has more cells than line 2 has names"),
        ("a.csv", 'text\n"One\nTwo', None, "line 3 is not valid CSV"),
        ("a.csv", "text,text\na,b", None, "two columns have the same name"),
        ("a.csv", "First sentence\nSecond", None, "no column is named text"),
        ("a.json", '["a", {b: 1}]', None, "item 2 is not valid JSON"),
        ("a.json", '["a", "b"', None, "item 2 is not valid JSON .*closing bracket is missing"),
        ("a.json", '["a", "b"] x', None, "there is more after the list"),
        ("a.parquet", "text", None, "cannot be read as Parquet"),
        ("a.jsonl.gz", gzip.compress(b'"a"', mtime=0)[:-4], None, "not a whole gzip file"),
        ("a.txt", "text", "text", "plain text, which has no columns"),
    ],
)
def test_a_fault_is_named_with_its_place(tmp_path, name, content, column, message):
    with pytest.raises(AssayError, match=message):
        read(tmp_path, name, content, column)
