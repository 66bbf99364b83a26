"""What `assay run` shows while it runs."""


def close() -> None:
    """Take the live display down, if there is one."""
