"""The error for a job or an attempt that is not there."""

from collections.abc import Sequence

from ticktrace_schemas.errors import BadInput


class NotFound(BadInput):
    """There is no such job or attempt. `warnings` may say why, as when the pipeline lags.

    Example:
        >>> try:
        ...     traces.job("no such job")
        ... except ticktrace_query.NotFound as error:
        ...     print(error, error.warnings)
    """

    def __init__(self, message: str, warnings: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.warnings = list(warnings)
        for warning in warnings:
            self.add_note(f"warning: {warning}")
