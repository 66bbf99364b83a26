"""`assay compare`, on tables that are written here and on those of an earlier release."""

import re
import tarfile
from pathlib import Path

import numpy as np
import pytest

from assay.artifact import write_csv
from assay.cli import main

from tiny import shared

SUMMARY = {"model": "m", "variant": "v", "runtime": "openvino", "precision": "int4"}
SUMMARY |= {"device": "cpu", "settings": "default", "status": "ok", "reason": ""}
SUMMARY |= {"size_mb": 1104.5, "folder_mb": 1110.0, "kl_mean": 0.05, "path_kl": 2.1e-7}
SUMMARY |= {"top1_agreement": 0.9, "perplexity_ratio": 1.05, "T_score": 0.9, "T_drop": 0.0}
SUMMARY |= {"T_drop_low": -0.01, "T_drop_high": 0.01, "T_changed": 4, "T_rows": 400}
SUMMARY |= {"parity_model": "m", "parity_text": "built-in", "parity_tokens": 2048, "threads": 2}
SUMMARY |= {"hardware": "AMD EPYC; 2 logical CPUs", "source": "a/b", "revision": "abc"}
ROW = SUMMARY | {"batch": 1, "sequence": 32, "new_tokens": 32, "prompt": "synthetic"}
ROW |= {"timing": "steady", "decode_tokens_per_s": 100.0, "decode_spread": 0.04}
ROW |= {"first_token_ms": 1200.0, "first_token_spread": 0.04, "peak_memory_mb": 500.0}


def write(path, *changes, row=ROW):
    write_csv([row | one for one in changes or [{}]], list(row), Path(path))
    return str(path)


@pytest.fixture
def compare(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write("old.csv")

    def run(new, old="old.csv"):
        """`new` is a name, or how its one row differs."""
        code = main(["compare", old, write("new.csv", new) if isinstance(new, dict) else new])
        return code, "".join(capsys.readouterr())

    return run


def section(text, title):
    return text.partition(f"\n{title}\n")[2].partition("\n\n")[0]


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        (
            {"decode_tokens_per_s": 70.0},
            "decode_tokens_per_s 100 -> 70 (-30%) at batch 1, sequence 32",
        ),
        ({"first_token_ms": 1800.0}, "first_token_ms 1,200 -> 1,800 (+50%)"),
        ({"peak_memory_mb": 600.0, "timing": "disturbed"}, "peak_memory_mb 500 -> 600"),
        ({"folder_mb": 1200.0, "hardware": "other"}, "folder_mb 1,110 -> 1,200"),
        ({"kl_mean": 0.06}, "kl_mean 0.0500 -> 0.0600 (+20%)"),
        ({"kl_mean": 0.06, "model": "new", "parity_model": "new"}, "kl_mean"),
        ({"path_kl": 0.01}, "path_kl 2.1e-07 -> 0.0100"),
        ({"top1_agreement": 0.85}, "top1_agreement 0.900 -> 0.850"),
        ({"perplexity_ratio": 1.1}, "perplexity_ratio"),
        ({"T_score": 0.8}, "T_score 0.900 -> 0.800"),
        ({"T_drop": 0.03, "T_drop_low": 0.015, "T_drop_high": 0.05}, "T_drop 0 -> 0.0300"),
        ({"T_score": 0.8, "source": "./next"}, "T_score"),
        ({"T_changed": 40}, "T_changed 4 -> 40"),
        ({"status": "over_limit", "reason": "=why"}, "status ok -> over_limit: =why"),
        ({"status": "skipped"}, "status ok -> skipped"),
        ({"status": "error", "reason": "a\x1b[2J\nb", "kl_mean": None}, "ok -> error: a[2J b"),
    ],
)
def test_what_is_worse_one_way_is_better_the_other(compare, change, shown):
    code, text = compare(change)
    assert (code, section(text, "Better")) == (1, "")
    assert shown in section(text, "Worse")
    assert "1 regression in 1 shared row" in text
    code, text = compare("old.csv", "new.csv")
    assert (code, section(text, "Better").count("->")) == (0, 1)


def test_noise_is_not_shown(compare):
    noise = {"decode_tokens_per_s": 81.0, "first_token_ms": 1450.0, "kl_mean": 0.053}
    noise |= {"path_kl": 1e-5, "top1_agreement": 0.89, "T_score": 0.88, "T_changed": 8}
    noise |= {"T_drop": 0.02, "T_drop_low": -0.005, "T_drop_high": 0.04, "peak_memory_mb": 530.0}
    assert compare(noise) == (
        0,
        "OLD is old.csv, and NEW is new.csv.\n\nNo regression in 1 shared row.\n",
    )


def test_two_draws_of_the_same_accuracy_seldom_differ(compare):
    scores = np.random.default_rng(0).binomial(400, 0.9, (2000, 2)) / 400
    for side, name in enumerate(("old.csv", "new.csv")):
        write(
            name,
            *({"variant": f"v{n}", "T_score": float(s)} for n, s in enumerate(scores[:, side])),
        )
    assert 0.03 < compare("new.csv")[1].count("T_score") / len(scores) < 0.07


SLOW, LOSSY = {"decode_tokens_per_s": 50.0}, {"kl_mean": 0.5}


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (SLOW | {"hardware": "M2"}, "hardware was AMD EPYC; 2 logical CPUs and is M2"),
        (SLOW | {"threads": 1}, "threads was 2 and is 1"),
        (SLOW | {"prompt": "english"}, "prompt was synthetic and is english"),
        (SLOW | {"new_tokens": 3}, "new_tokens was 32 and is 3"),
        (SLOW | {"timing": "disturbed"}, "the timing was disturbed in NEW"),
        (SLOW | {"timing": "noisy", "decode_spread": 1.6}, "its runs vary as much"),
        (LOSSY | {"parity_text": "a.txt"}, "parity_text was built-in and is a.txt"),
        (LOSSY | {"parity_tokens": 256}, "parity_tokens was 2048 and is 256"),
        (LOSSY | {"parity_model": "base"}, "the reference was m and is base"),
        (LOSSY | {"revision": "def"}, "the reference was a/b at abc and is a/b at def"),
        ({"T_score": 0.5, "T_rows": 40}, "the task T, since T_rows was 400 and is 40"),
        ({"T_changed": 99, "source": "a/c"}, "the drop in T, since the reference was a/b at"),
        ({"T_score": None}, "T_score, which NEW does not have"),
    ],
)
def test_what_cannot_be_compared_is_said_and_not_judged(compare, change, why):
    code, text = compare(change)
    assert code == 0
    assert why in section(text, "Not compared")
    assert text.endswith("but not every figure was compared.\n")


def test_rows_that_appear_and_vanish(compare):
    write("old.csv", {}, {"batch": 4}, {"variant": "gone"})
    code, text = compare(write("new.csv", {}, {"variant": "added"}))
    assert (code, section(text, "Only in NEW")) == (0, "  added: ok")
    assert section(text, "Only in OLD") == "  v at batch 4, sequence 32\n  gone"
    assert compare(write("new.csv", {}, {"variant": "added", "status": "error"}))[0] == 1


def test_size_and_quality_count_once_for_all_points(compare):
    write("old.csv", {}, {"batch": 4})
    assert (
        "1 regression in 2 shared rows" in compare(write("new.csv", LOSSY, LOSSY | {"batch": 4}))[1]
    )


def test_tables_that_share_no_row_do_not_pass(compare):
    for rows in ([{"variant": "w"}], [{"batch": 4}], [{"model": "a"}, {"model": "b"}]):
        code, text = compare(write("new.csv", *rows))
        assert (code, "share no row" in text) == (1, True)


def test_each_way_to_name_a_run(compare):
    for name in ("2026-01-02T03-04-05Z", "2026-02-02T03-04-05Z"):
        write(f"results/history/{name}/report.csv")
    write("results/report.csv", SLOW)
    write("results/summary.csv", row=SUMMARY)
    for old in ("2026-01-02T03-04-05Z", "2026-02", "results/history/2026-01-02T03-04-05Z/"):
        for new in ("results", ".", "results/report.csv"):
            assert "1 regression" in compare(new, old)[1]
    assert "2 runs begin with 2026." in compare(".", "2026")[1]
    assert "The latest runs are 2026-01-02T03-04-05Z, 2026-02" in compare(".", "last")[1]
    assert "holds no report.csv or summary.csv" in compare("results/history")[1]


def test_a_report_that_is_older_than_its_summary_is_not_taken_for_the_run(compare):
    write("results/report.csv")
    write("results/summary.csv", LOSSY, row=SUMMARY)
    code, text = compare("results")
    assert (code, "kl_mean" in section(text, "Worse")) == (1, True)
    assert "timings, which NEW does not have" in text


@pytest.mark.parametrize("change", [{"status": "over_limit"}, {"top1_agreement": 0.2}])
def test_nor_is_one_with_the_same_size_and_kl(compare, change):
    write("results/report.csv")
    write("results/summary.csv", change, row=SUMMARY)
    code, text = compare("results")
    assert (code, next(iter(change)) in section(text, "Worse")) == (1, True)


def in_german(text):
    cells = text.replace("; ", "|").replace(",", ";").replace(".", ",").replace("1104,5", "1.104,5")
    return cells.replace("AMD EPYC|2 logical CPUs", '"AMD EPYC; 2 logical CPUs"')


@pytest.mark.parametrize(
    "save",
    [
        in_german,
        lambda text: in_german(text).replace("2,1e-07", "2.1e-07"),
        lambda text: text.replace("m,v,", "M,v,").replace("built-in", "Built-in"),
        lambda text: "\ufeffMy results\r\n\r\n" + text.replace("\n", "\r\n") + ",,,\r\n",
        lambda text: text.replace(",", "\t").replace("2.1e-07", "2.10E-07"),
        lambda text: text.replace("1200,", '"1,200.00",').replace("0.9,", "90%,"),
        lambda text: re.sub(r"^.*", lambda names: names[0].upper(), text).replace(",ok", ", OK "),
        lambda text: text.replace(",2,", ",2.0,").replace(",1,32,", ",1.0,32.0,"),
    ],
)
def test_a_table_that_a_spreadsheet_saved(compare, save):
    expected = compare(LOSSY)
    Path("new.csv").write_text(save(Path("new.csv").read_text()), encoding="utf-8", newline="")
    assert compare("new.csv") == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "has no rows"),
        ("a,b\n1,2\n", "has no column model, status or variant"),
        ("model,variant,status\nm,v,fine\n", "line 2: the status 'fine' is none of ok"),
        ("model,variant,status\nm,,ok\n", "line 2 has no variant"),
        ("model,variant,status\nm,v,ok\nm,v,error\n", "line 3 has the model, variant"),
        (
            "model,variant,status,kl_mean\nm,v,ok,05. Jan\n",
            "kl_mean is '05. Jan', which is no number",
        ),
        ("model,variant,status,kl_mean\nm,v,ok,1e999\n", "which is no number"),
        ("model;variant;status;size_mb\nm;v;ok;1,234\n", "may mark decimals or thousands"),
        ("model;variant;status;size_mb;kl_mean\nm;v;ok;1,5;0.5\n", "with one decimal mark"),
    ],
)
def test_a_table_that_cannot_be_read(compare, content, message):
    Path("new.csv").write_text(content)
    code, text = compare("new.csv")
    assert (code, text.startswith("assay: new.csv"), message in text) == (1, True, True)


def test_the_tables_of_the_first_release(compare):
    with tarfile.open(shared("results-format-1.tar.gz")) as archive:
        text = archive.extractfile("results/report.csv").read().decode()
    Path("old.csv").write_text(text)
    Path("new.csv").write_text(text.replace("0.014247", "0.03"))
    code, shown = compare("new.csv")
    assert (code, section(shown, "Worse")) == (
        1,
        "  onnx-gptq\n    kl_mean 0.0142 -> 0.0300 (+111%)",
    )
