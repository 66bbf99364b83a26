"""The logger that `assay run` gives Snakemake, which finds its plugins by this package's name."""

from logging import LogRecord

from snakemake_interface_logger_plugins.base import LogHandlerBase


class LogHandler(LogHandlerBase):  # type: ignore[misc]
    writes_to_stream = has_filter = has_formatter = True
    writes_to_file = needs_rulegraph = False

    def __post_init__(self) -> None:
        # Every Snakemake in this environment imports the package, also for another workflow.
        from assay.pipeline.events import Listener

        self._listener = Listener(self.common_settings.dryrun, self.common_settings.nocolor)

    def emit(self, record: LogRecord) -> None:
        try:
            self._listener.hear(record)
        except Exception:  # or the thread that delivers the records would end
            self.handleError(record)

    def close(self) -> None:
        self._listener.close()
        super().close()
