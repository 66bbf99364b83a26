"""report.html: one file that needs no network."""

import base64
import hashlib
from importlib import resources
from pathlib import Path

from assay import __version__
from assay.artifact import write_text
from assay.config import Config
from assay.errors import AssayError
from assay.report import ties, wording
from assay.report.answer import answer
from assay.report.chart_data import chart_data
from assay.report.contests import contests
from assay.report.page_table import columns
from assay.report.problems import problems, tally, unanswered, withheld_tokenizers
from assay.report.replies import replies
from assay.report.rows import Failures, report_rows

ASSETS = Path(__file__).with_name("assets")


def write_page(config: Config, output: Path, failures: Failures | None = None) -> None:
    failures = failures or {}
    rows = report_rows(config, failures)
    answers = [answer(contest) for contest in contests(config, rows, failures)]
    charts = chart_data(answers)
    scripts = [_asset("table.js")]
    if charts["contests"]:
        scripts += [_plotly(), _asset("labels.js"), _asset("charts.js")]
    hardware = list(dict.fromkeys(row["hardware"] for row in rows if "hardware" in row))
    if len(hardware) > 1:
        numbers = {name: number for number, name in enumerate(hardware, start=1)}
        rows = [row | {"hardware_number": numbers.get(row.get("hardware"))} for row in rows]
    page = _render(
        config=config,
        answers=answers,
        charts=charts,
        rows=rows,
        columns=columns(rows),
        hardware=hardware,
        replies=replies(config, failures),
        problems=unanswered(config, failures, rows) + problems(rows),
        withheld=withheld_tokenizers(rows),
        tally=tally(rows),
        style=_asset("page.css"),
        scripts=scripts,
        policy=_policy(scripts),
    )
    write_text(output, page.encode(errors="replace").decode())  # JSON can hold half a character


def _render(**values: object) -> str:
    import jinja2  # here, because the Snakefile imports this module in every job

    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.globals |= {"words": wording, "margin": ties.MARGIN, "version": __version__}
    return environment.from_string(_asset("page.html.jinja")).render(values)


def _asset(name: str) -> str:
    return (ASSETS / name).read_text(encoding="utf-8")


def _plotly() -> str:
    try:
        bundle = resources.files("plotly") / "package_data" / "plotly.min.js"
        return bundle.read_text(encoding="utf-8")
    except (ImportError, OSError) as error:
        raise AssayError(
            "The report's charts need plotly.min.js, from the package plotly. Install plotly."
        ) from error


def _policy(scripts: list[str]) -> str:
    """The browser runs these scripts and no other, and fetches nothing."""
    digests = (base64.b64encode(hashlib.sha256(script.encode()).digest()) for script in scripts)
    allowed = " ".join(f"'sha256-{digest.decode()}'" for digest in digests)
    return (
        f"default-src 'none'; script-src {allowed}; style-src 'unsafe-inline'; "
        "img-src data:; base-uri 'none'; form-action 'none'"
    )
