"""The result of `estimate`, as users see it."""

import dataclasses
from pathlib import Path
from typing import Any

from graphsdk.errors import ConfigError
from graphsdk.planning import report
from graphsdk.planning.charts import svg_chart
from graphsdk.planning.figures import Figures, RankEstimate
from graphsdk.planning.trace import trace_bytes
from graphsdk.support.files import PathLike, write_atomically

__all__ = ["Estimate", "RankEstimate"]


class Estimate:
    """The memory, traffic and time of a job. Get one from `estimate`, and print it to see what `graphsdk plan` shows.

    Args:
        figures: What `estimate` has worked out.
    """

    def __init__(self, figures: Figures) -> None:
        self._figures = figures

    @property
    def ranks(self) -> list[RankEstimate]:
        """The figures of each rank."""
        return self._figures.ranks

    @property
    def seconds(self) -> float | None:
        """The time of one run or training step, or None if no hardware was given."""
        return self._figures.seconds

    @property
    def fits(self) -> bool | None:
        """Whether each rank's memory is within a card's, or None if no hardware was given."""
        return self._figures.fits

    def to_dict(self) -> dict[str, Any]:
        """Give the figures as plain data.

        Returns:
            What `graphsdk plan --json` prints: `seconds`, `fits`, `seconds_by_part`, `notes`, and `ranks` with the
            fields of each RankEstimate.
        """
        return {
            "seconds": self.seconds,
            "fits": self.fits,
            "seconds_by_part": self._figures.seconds_by_part(),
            "notes": self._figures.notes(),
            "ranks": [dataclasses.asdict(rank) for rank in self.ranks],
        }

    def save_trace(self, path: PathLike) -> Path:
        """Write the ranks' schedules as a Chrome trace, which Perfetto shows with their bubbles and waits.

        Args:
            path: The JSON file to write.

        Returns:
            The path of the file.

        Raises:
            ConfigError: No hardware was given, so there are no times.
            FileError: The file cannot be written.
        """
        if self.seconds is None:
            raise ConfigError("a trace shows times, which depend on the hardware; give --hardware, or hardware=")
        return write_atomically(path, trace_bytes(list(self._figures.tracks.values())))

    def save_chart(self, path: PathLike) -> Path:
        """Draw the memory and the time by part.

        Args:
            path: The SVG file to write.

        Returns:
            The path of the file.

        Raises:
            FileError: The file cannot be written.
        """
        return write_atomically(path, svg_chart([self._figures], [self._figures.title]).encode())

    def __str__(self) -> str:
        return report.as_text(self._figures)

    def __repr__(self) -> str:
        return f"<Estimate of {self._figures.title}>"

    def _repr_html_(self) -> str:
        return report.as_html(self._figures) + svg_chart([self._figures], [""])
