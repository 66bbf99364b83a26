"""report.html: one file that needs no network."""

import base64
import hashlib
import os
from importlib import resources
from pathlib import Path
from urllib.parse import quote

from assay import __version__, report
from assay.config import Config
from assay.errors import AssayError
from assay.measure.noise import MARGIN
from assay.records import write_text
from assay.report.decision import decide
from assay.report.page.answers import changes, replies
from assay.report.page.charts import chart_data
from assay.report.page.table import flaws, is_as_stored, share, size_notes, standing_columns, table
from assay.report.ranking import advise, contests
from assay.report.rows import problems, report_rows, tally, unanswered, withheld_tokenizers
from assay.report.stored import Failures

__all__ = ["replies", "write_page"]

ASSETS = Path(report.__file__).with_name("assets")


def write_page(config: Config, output: Path, failures: Failures) -> None:
    rows, decision = report_rows(config, failures), decide(config, failures)
    fields = contests(config, rows, failures)
    charts = chart_data(fields, rows, decision)
    scripts = [_asset(name) for name in ("view.js", "filter.js", "table.js")]
    if charts["contests"]:
        scripts += [_plotly(), _asset("labels.js"), _asset("charts.js")]
    page = _render(
        config=config,
        decision=decision,
        standing_columns=standing_columns(config, decision),
        link=lambda path: quote(Path(os.path.relpath(path, output.parent)).as_posix()),
        advice=[advise(contest, decision) for contest in fields],
        charts=charts,
        table=table(config, rows),
        size_notes=size_notes(rows),
        changes=changes(config, failures),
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
    import jinja2  # here, since planning imports this module

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(ASSETS),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {"words": report, "tie_margin": MARGIN, "version": __version__}
    environment.globals |= {"share": share, "flaws": flaws, "is_as_stored": is_as_stored}
    return environment.get_template("page.html.jinja").render(values)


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
