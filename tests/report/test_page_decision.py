"""What the page says of the winner, of unsure timings, of sizes and of the tasks."""

import re
from pathlib import Path

import pytest

from assay import layout
from assay.config.tasks import TaskSection
from assay.measure.task_records import TaskRecord
from assay.report.grid import subjects
from assay.report.page import answers, write_page

from sweeps import TORCH

VARIANTS = {
    "pytorch": TORCH | {"rate": 9.0, "size": 400.0, "first": 900.0},
    "int8": {"rate": 45.0, "size": 150.0, "kl": 0.01, "first": 120.0},
    "gptq": {"rate": 70.0, "size": 90.0, "kl": 0.08, "first": 200.0},
    "rtn": {"rate": 90.0, "size": 80.0, "kl": 0.05, "first": 280.0},
}
GOAL = {"best": "first_token_ms", "require": {"folder_mb": 120, "kl_mean": 0.1}}
HOSTILE = "</td></table><img src=x onerror=window.ran=1>&amp;"


def with_task(config, changed, rows=40, text="Ticket {}", answer="billing"):
    """Each variant gets its first `changed[name]` rows wrong, and the original none."""

    def write(path, wrong):
        scored = [
            {"row": n + 1, "answer": answer if n < wrong else "bug", "score": float(n >= wrong)}
            | {"prompt": text.format(n + 1), "expected": "bug"}
            for n in range(rows)
        ]
        scores = {"metric": "accuracy", "score": 1 - wrong / rows, "rows": scored}
        TaskRecord(source="b", revision=None, device="cpu", scores=scores).write(Path(path))

    for model in config.models:
        write(layout.TASK_ORIGINAL.format(model=model, task="tickets"), 0)
    for one in subjects(config):
        write(layout.TASK.format(**one.names, task="tickets"), changed.get(one.variant, 0))
    task = TaskSection(data="tickets.csv", prompt="{text}", answer="label")
    return config.model_copy(update={"tasks": {"tickets": task}})


def of_two_models(sweep, first, second, **keys):
    one, other = sweep(first, model="base", **keys), sweep(second, model="tuned", **keys)
    return one.model_copy(update={"models": one.models | other.models})


def lines(browser, selector):
    return [" ".join(row.text.split()) for row in browser.all(f"{selector} tbody tr")]


@pytest.mark.slow
def test_the_winner_comes_with_its_folder_command_card_and_margins(browser, sweep):
    browser.show(sweep(VARIANTS, goal=GOAL), scripts=False)
    assert browser.one(".verdict h2").text == "gptq"
    assert browser.one("#folder").text == "results/m/variants/gptq"
    assert browser.one("#command").text == "assay generate results/m/variants/gptq 'Your prompt'"
    card = Path("results/m/variants/gptq/README.md").resolve()
    assert browser.one("#card").get_property("href") == card.as_uri()
    assert lines(browser, ".requirements") == [
        "first_token_ms the best 200",
        "folder_mb at most 120 90.0 30.0 to spare",
        "kl_mean at most 0.1 0.0800 0.0200 to spare",
    ]
    assert "1.40 times as good as rtn (99% interval" in browser.one(".lead").text
    assert browser.one(".verdict .meaning").text.startswith("KL measures how far")
    outcomes = [text.strip() for text in browser.texts(".standings .words")]
    assert outcomes == ["winner", "meets the requirements", *["misses folder_mb"] * 2]
    assert browser.texts(".standings .unmet") == ["150", "400"]


def test_the_link_to_the_card_starts_from_the_page(sweep):
    write_page(sweep(VARIANTS, model="a #1"), page := Path(layout.PAGE), {})
    assert 'href="a%20%231/variants/rtn/README.md"' in page.read_text(encoding="utf-8")


@pytest.mark.slow
def test_a_tie_and_no_winner(browser, sweep):
    browser.show(sweep(VARIANTS | {"twin": VARIANTS["gptq"]}, goal=GOAL), scripts=False)
    assert browser.one(".headline").text == "A tie between gptq and twin. Take gptq."
    browser.show(
        sweep(VARIANTS, goal=GOAL | {"require": {"folder_mb": 70}}), width=390, scripts=False
    )
    assert browser.one(".verdict h2").text == "No variant meets the goal. The nearest is rtn."
    assert lines(browser, ".requirements") == ["folder_mb at most 70 80.0 misses by 10.0"]
    assert (browser.all(".winner"), browser.overflow()) == ([], 0)


@pytest.mark.slow
def test_several_models_with_failed_rows(browser, sweep):
    large = {name: own | {"size": own["size"] * 2} for name, own in VARIANTS.items()}
    config = of_two_models(sweep, large, VARIANTS, goal=GOAL, batch=(1, 2, 4, 8), sequence=(8, 64))
    broken = subjects(config)[-2]
    browser.show(config, {broken.manifest: "it broke"}, width=390)
    assert browser.one(".verdict h2").text == "rtn of tuned"
    base, tuned = browser.texts("#by-model tbody tr")
    assert "The nearest is rtn of base. folder_mb at most 120: 160, misses by 40.0." in base
    assert "results/tuned/variants/rtn" in tuned
    assert "Failed, and so took no part: gptq of tuned." in browser.texts(".doubts li")
    assert browser.texts("#contest :checked") == ["tuned on cpu"]
    assert (browser.one("#showing").text, browser.overflow()) == ("Rows 1 to 50 of 64", 0)
    browser.enter("#filter", "tuned error")
    assert browser.column("variant") == ["gptq"] * 8
    assert browser.one("#rows td").get_attribute("data-of").strip() == "tuned"


@pytest.mark.slow
def test_an_unsure_timing_is_marked_wherever_it_shows(browser, sweep):
    variants = {
        "steady": {"kl": 0.01, "rate": 5.0},
        "jumpy": {"kl": 0.01, "rate": 500.0, "spread": 1.07},
        "crowded": {"kl": 0.01, "rate": 10.0, "disturbed": True},
        "slow-start": {"kl": 0.01, "rate": 20.0},
    }
    config = sweep(variants, goal={"require": {"first_token_ms": 90}})
    record = subjects(config)[-1].benchmark(1, 8)
    record.write_text(re.sub(r'(first_token_spread": )[\d.]+', r"\g<1>0.6", record.read_text()))
    browser.show(config)
    assert browser.column("status") == ["ok", "ok, noisy", "ok, disturbed", "ok, noisy"]
    assert browser.texts("#table .status.ok") == ["ok"]
    assert browser.column("decode_spread")[1] == "107.0%"
    assert browser.texts("#rows tr:first-child .flawed") == []
    assert browser.texts("#rows tr:last-child .flawed") == ["20.0", "60.0%", "370"]
    assert browser.texts(".requirements .flawed") == ["500", "20.0"]
    assert browser.all(".requirements .met") == []
    assert browser.texts(".standings .status") == ["noisy", "disturbed"]
    labels = set(browser.texts("#frontier .annotation-text"))
    assert labels == {"steady", "jumpy (noisy)", "crowded (disturbed)", "slow-start"}
    assert len([text for text in browser.texts("#firstToken-batch .textpoint") if text == "~"]) == 3


@pytest.mark.parametrize(("size", "is_explained"), [(400.0, True), (800.0, False)])
def test_a_checkpoint_stored_in_another_precision_is_explained(sweep, size, is_explained):
    exported = {"precision": "fp32", "kl": 0.0, "size": 800.0}
    config = sweep({"pytorch": TORCH | {"size": size}, "onnx-fp32": exported})
    write_page(config, page := Path("report.html"), {})
    text = page.read_text(encoding="utf-8")
    assert ("pytorch is that of the checkpoint as stored, at 16 bits" in text) == is_explained
    assert set(re.findall(r'as-stored">(\d+)', text)) == ({"400"} if is_explained else set())


@pytest.mark.slow
def test_the_answers_that_changed_are_listed_as_text(browser, sweep):
    goal = GOAL | {"require": {"tickets_drop": 0.01}}
    config = sweep(VARIANTS)
    config = with_task(config, {"rtn": 39, "gptq": 2}, text=HOSTILE + "{}", answer=HOSTILE)
    config = config.model_copy(update={"goal": type(config.aim)(**goal)})
    failed = Path(layout.TASK.format(**subjects(config)[0].names, task="tickets"))
    browser.show(config, {failed: "no memory"}, width=390)
    assert browser.column("tickets_score") == ["", "100.0%", "95.0%", "2.5%"]
    assert browser.column("tickets_changed") == ["", "0", "2", "39"]
    assert "40 rows are too few" in browser.one(".doubts").text
    assert browser.one(".requirements .unsure").text == "0.0100 to spare, in doubt"
    outcomes = browser.texts(".outcome")
    assert "Not scored: no memory" in outcomes[0]
    assert "39 of 40 answers changed score 2.5%, drop 97.5% (" in outcomes[3]
    for summary in browser.all("#tasks summary"):
        summary.click()
    assert browser.texts(".changes td")[5:10] == ["2", f"{HOSTILE}2", "bug", "bug", HOSTILE]
    assert len(browser.all(".changes tbody tr")) == 2 + answers.MOST_CHANGES
    (rest,) = browser.texts(".rest")
    assert "results/m/tasks/tickets/rtn/cpu/default.json" in rest
    assert all(Path(name).is_file() for name in browser.texts(".rest code"))
    assert (browser.all("img"), browser.overflow()) == ([], 0)
    browser.enter("#filter", "tickets_drop>1%")
    assert browser.column("variant") == ["gptq", "rtn"]


def test_many_long_answers_leave_the_page_small(sweep, monkeypatch):
    monkeypatch.setattr(answers, "MOST_CHANGES_IN_ALL", 40)
    plain, page = sweep(VARIANTS), Path("report.html")
    write_page(plain, page, {})
    without = page.stat().st_size
    text = "Ticket: " + "word " * 200 + "number {}?"
    write_page(with_task(plain, dict.fromkeys(VARIANTS, 2000), rows=2000, text=text), page, {})
    assert page.stat().st_size - without < 40_000
    assert re.findall(r"Ticket: .* number (\d+)\?", page.read_text(encoding="utf-8")) == [
        str(n) for _ in VARIANTS for n in range(1, 11)
    ]
