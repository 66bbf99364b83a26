"""A run's status, its estimates and its display, without Snakemake."""

import io
import json
import re
import shutil
import sys
import threading
from pathlib import Path

import pytest

from assay import layout, progress
from assay.config import Config
from assay.errors import DownloadError
from assay.pipeline import STAGES, display
from assay.pipeline.display import Display, LiveDisplay, Snapshot
from assay.pipeline.dry_run import listing
from assay.pipeline.estimate import Estimate, Estimator, duration
from assay.pipeline.resources import Resources
from assay.pipeline.status import Status
from assay.pipeline.targets import advice, near

VARIANTS = {
    "onnx-int8": {"runtime": "onnxruntime", "precision": "int8"},
    "onnx-int4": {"runtime": "onnxruntime", "precision": "int4", "method": "gptq"},
}
CONFIG = Config(models={"m": "owner/name"}, variants=VARIANTS)
# SmolLM2-1.7B's, of which the hub holds 3.42 GB.
LARGE = {
    "model_type": "llama",
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 24,
    "num_attention_heads": 32,
    "vocab_size": 49152,
    "tie_word_embeddings": True,
    "torch_dtype": "bfloat16",
}


@pytest.fixture(autouse=True)
def _empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def job(pattern, config=CONFIG, **wildcards):
    return STAGES[pattern](config, {"model": "m"} | wildcards)


def timings(count):
    way = {"variant": "onnx-int8", "device": "cpu", "settings": "default", "batch": "1"}
    return [job(layout.BENCHMARK, **way, sequence=str(n + 1)) for n in range(count)]


def status_of(jobs, **keys):
    (status := Status(lambda _: Estimate(100, 1, 0, True), **keys)).expect(jobs)
    return status


def left(status, now=0):
    return sum(stage.seconds_left for stage in status.stages(now))


@pytest.mark.parametrize(
    ("taken", "learns", "expected"),
    [(100, True, 300), (300, True, 900), (25, True, 75), (0.01, True, 300), (300, False, 300)],
)
def test_finished_jobs_correct_the_time_left(taken, learns, expected):
    status = status_of(jobs := timings(4), learns=learns)
    status.start(jobs[0], 0)
    status.finish(jobs[0], taken)
    assert left(status) == pytest.approx(expected, rel=0.1)


def test_a_running_job_says_how_far_it_is():
    status = status_of(jobs := timings(1))
    status.start(jobs[0], 0)
    assert (left(status, 40), left(status, 500)) == (60, 50)
    jobs[0].log.parent.mkdir(parents=True)
    jobs[0].log.write_text("x\n" * 9999 + "10:00:00 runs: 2/6, about 80 s left\nnoise\n10:00:02 ru")
    (stage,) = status.stages(40)
    assert (stage.seconds_left, stage.doing) == (80, ["onnx-int8, batch 1, sequence 1: runs: 2/6"])


def test_what_track_writes_is_read_back(capsys, monkeypatch):
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0)
    items = progress.track("abc", "letters")
    next(items), next(items)
    Path("log").write_text(capsys.readouterr().out)
    assert progress.latest(Path("log")).text == "letters: 1/3"
    assert progress.latest(Path("absent")) == progress.Note()


def test_a_checkpoint_changes_the_jobs():
    status = status_of((jobs := timings(5))[:2])
    status.start(jobs[0], 0)
    status.finish(jobs[0], 100)
    status.expect(jobs[2:])
    assert [dict(stage.counts) for stage in status.stages(100)] == [{"done": 1, "waiting": 3}]


def test_what_a_failure_blocks_takes_no_time_until_it_is_tried_again():
    built = job(layout.VARIANT, variant="onnx-int8")
    status = status_of(jobs := [*timings(2), built])
    status.start(built, 0)
    status.fail(built)
    status.expect(jobs)
    assert [stage.name for stage in status.stages(0)] == ["variant", "benchmark"]
    assert Snapshot(status.stages(0)).headline.startswith("0/3 jobs, 1 failed, 2 cannot run")
    assert left(status) == 0
    status.start(built, 0)
    status.expect(jobs)
    assert left(status) == 300


def test_a_pipe_gets_a_line_while_nothing_finishes(capsys, monkeypatch):
    status, asked = status_of(jobs := timings(2)), threading.Event()
    status.start(jobs[0], 0)
    jobs[0].log.parent.mkdir(parents=True)
    jobs[0].log.write_text("10:00:00 fetching [red]\x1b[2J\n")
    monkeypatch.setattr(display, "_LINE_SECONDS", 0.01)
    Display(lambda: asked.set() or Snapshot(status.stages(20))).start()
    asked.wait()
    display.close()
    assert capsys.readouterr().err.splitlines()[0].partition("] ")[2] == (
        "0/2 jobs, about 3 min left; "
        "benchmark 0/2 (onnx-int8, batch 1, sequence 1: fetching [red]\\x1b[2J)"
    )


def test_what_is_printed_stays_whole_above_the_live_display(monkeypatch):
    (terminal := io.StringIO()).isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setenv("COLUMNS", "30")
    monkeypatch.setenv("TERM", "xterm")
    LiveDisplay(lambda: Snapshot([])).start()
    table = "[bold]a[/bold] :smile:\tb   \n" + "word " * 40
    try:
        kept = sys.stderr
        print("begun", end="", file=sys.stderr, flush=True)
        (thread := threading.Thread(target=lambda: print(table, file=sys.stderr))).start()
        thread.join()
    finally:
        display.close()
    print(" and ended", file=kept)
    assert sys.stderr is terminal
    assert f"{table}\n" in terminal.getvalue()
    assert terminal.getvalue().endswith("begun and ended\n")


def planned(monkeypatch, fetch, *others):
    Path("hub").mkdir(exist_ok=True)
    Path("hub/config.json").write_text(json.dumps(LARGE))
    monkeypatch.setattr("assay.sources.hub.fetch_config", fetch)
    built = job(layout.VARIANT, variant="onnx-int8")
    jobs = [job(layout.SOURCE), job(layout.EXPORTED), built, *others]
    return listing(CONFIG, Resources(CONFIG), [(one, "it is new") for one in jobs])


def test_a_hub_model_is_estimated_from_its_config(monkeypatch):
    text = planned(monkeypatch, lambda _: Path("hub"))
    assert "and write about 1.8 GB" in text
    assert text.endswith("Downloading m comes on top: about 3.4 GB.")
    usage = shutil.disk_usage(".")._replace(free=10**9)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    Path("hub/model.safetensors").touch()
    text = planned(monkeypatch, lambda _: Path("hub"), job(layout.ROUND, round="1"))
    assert "write at least 1.8 GB. The disk has 1.0 GB free.\nThat is too little." in text
    assert "Downloading" not in text
    assert re.search(r"Trying all 2 candidates would take about \d+ min and \d\.\d GB", text)


def test_a_model_that_cannot_be_estimated_is_named(monkeypatch):
    def offline(_):
        raise DownloadError("the hub is down.")

    text = planned(monkeypatch, offline)
    assert "would take at least" in text
    assert text.endswith("m is not estimated: the hub is down.")


def test_a_traced_model_has_no_times_yet(monkeypatch):
    monkeypatch.setitem(LARGE, "model_type", "gpt_neox")
    text = planned(monkeypatch, lambda _: Path("hub"))
    assert re.search(r"variant +1 +\? +\d\.\d GB", text)
    assert text.endswith("Its times are known after: assay run results/m/source")


def test_the_disk_estimate_is_near_the_real_size(builds):
    config = Config(models={"m": str(builds.root / "model")}, variants=VARIANTS)
    estimate = Estimator(config, Resources(config))(
        job(layout.VARIANT, config, variant="onnx-int8")
    )
    files = builds.variant(**VARIANTS["onnx-int8"]).glob("*.onnx*")
    assert estimate.kept_bytes == pytest.approx(sum(p.stat().st_size for p in files), rel=0.25)


@pytest.mark.parametrize(
    ("seconds", "text"), [(0, "1 s"), (43, "45 s"), (58, "1 min"), (400, "7 min"), (9000, "2.5 h")]
)
def test_durations(seconds, text):
    assert duration(seconds) == text


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("results/Report.htm", "results/report.html"),
        ("results/m/variants/onnx_int4", "results/m/variants/onnx-int4"),
        ("results/m/onnx-int8", "results/m/variants/onnx-int8"),
        ("results/n/weights/gptq-int5", "results/m/weights/gptq-int4"),
        ("results/m/profile/onnx-int4/b7-s99", "results/m/profile/onnx-int4/cpu/default/b7-s99"),
        ("benchmrk", "benchmark"),
    ],
)
def test_the_nearest_target(typed, meant):
    assert near(typed, CONFIG, ["benchmark", "parity"])[0] == meant


def test_nothing_is_near():
    assert advice("results/" + "z" * 5000, CONFIG).startswith("The usual targets are")
