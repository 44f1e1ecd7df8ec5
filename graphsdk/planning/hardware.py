"""The figures of a cluster, and the TOML files that give them."""

import dataclasses
import importlib.resources
import math
import tomllib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from graphsdk.errors import ConfigError, suggestion
from graphsdk.ir import dtypes
from graphsdk.ir.dtypes import DataType
from graphsdk.support.files import PathLike, as_path, decode_text, read_bytes

BUILT_IN = ("a100-80g",)
_MAX_FILE_BYTES = 1 << 20
GIB = 2**30

PRODUCT_TYPES = {
    "fp16": dtypes.FP16,
    "bf16": dtypes.BF16,
    "fp32": dtypes.FP32,
    "fp64": dtypes.FP64,
    "int8": dtypes.INT8,
    "int32": dtypes.INT32,
    "int64": dtypes.INT64,
}


class Links(NamedTuple):
    """The links of one card to some others."""

    bytes_per_second: float  # in one direction
    latency: float  # in seconds


class Efficiency(NamedTuple):
    """The share of each peak that large operators reach."""

    products: float
    attention: float
    memory: float
    links: float


@dataclasses.dataclass(frozen=True)
class Hardware:
    """What a hardware file says, in bytes and seconds."""

    name: str
    memory_bytes: int
    memory_bytes_per_second: float
    operator_seconds: float
    fuses_operators: bool
    flops_per_second: Mapping[DataType, float]
    cards_per_server: int
    inside: Links
    between: Links | None
    efficiency: Efficiency

    def peak_flops(self, dtype: DataType) -> float:
        if dtype not in self.flops_per_second:
            key = next((name for name, own in PRODUCT_TYPES.items() if own is dtype), dtype)
            raise ConfigError(
                f"the graph multiplies in {key}, but the hardware {self.name!r} lacks card.tflops.{key}; add it"
            )
        return self.flops_per_second[dtype]

    def links_between_servers(self) -> Links:
        if self.between is None:
            raise ConfigError(
                f"the ranks are on several servers, but the hardware {self.name!r} lacks links.between; add its "
                f"gb_per_s and latency_us, or use at most server.cards = {self.cards_per_server} ranks"
            )
        return self.between


class _Range(NamedTuple):
    """The values that a setting may have."""

    text: str
    types: tuple[type, ...]
    least: float = 0
    most: float = math.inf

    def holds(self, value: Any) -> bool:
        return type(value) in self.types and self.least <= value <= self.most


# The limits keep every time finite, and catch figures that were given in bytes or operations.
_AMOUNT = _Range("a number from 0.000001 to 1000000, in the unit that its name gives", (int, float), 1e-6, 1e6)
_DELAY = _Range("a number of microseconds, from 0 to 1000000", (int, float), 0, 1e6)
_SHARE = _Range("a share from 0.001 to 1, such as 0.8", (int, float), 1e-3, 1)
_COUNT = _Range("a whole number of at least 1", (int,), 1)
_SWITCH = _Range("true or false", (bool,))

_REQUIRED = {
    "card.memory_gib": _AMOUNT,
    "card.memory_gb_per_s": _AMOUNT,
    "card.operator_us": _DELAY,
    "card.fuses_operators": _SWITCH,
    "server.cards": _COUNT,
    "links.inside.gb_per_s": _AMOUNT,
    "links.inside.latency_us": _DELAY,
    **{f"efficiency.{name}": _SHARE for name in Efficiency._fields},
}
_BETWEEN = {"links.between.gb_per_s": _AMOUNT, "links.between.latency_us": _DELAY}
_TFLOPS = {f"card.tflops.{name}": _AMOUNT for name in PRODUCT_TYPES}
_RANGES = _REQUIRED | _BETWEEN | _TFLOPS


def shipped_text(name: str) -> str:
    """Return the text of a built-in hardware file, or that of "template"."""
    return (importlib.resources.files(__package__) / "hardware_files" / f"{name}.toml").read_text(encoding="utf-8")


def read_hardware(name_or_path: PathLike) -> Hardware:
    """Return the built-in hardware of this name, or else what this file says."""
    if isinstance(name_or_path, str) and name_or_path in BUILT_IN:
        return parse_hardware(shipped_text(name_or_path), name_or_path, name_or_path)
    path = as_path(name_or_path)
    if not path.exists():
        raise ConfigError(
            f"there is no hardware {str(path)!r}{suggestion(path, BUILT_IN)}; give {', '.join(BUILT_IN)} or a file. "
            "`graphsdk hardware template` prints one to fill in"
        )
    return parse_hardware(decode_text(read_bytes(path, "the hardware file", _MAX_FILE_BYTES)), str(path), path.stem)


def parse_hardware(text: str, place: str, default_name: str) -> Hardware:
    """Check the text of a hardware file. `place` names it in messages."""
    try:
        settings = dict(_flattened(tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n"))))
    except (tomllib.TOMLDecodeError, RecursionError, ValueError) as error:
        raise ConfigError(
            f"{place} is not valid TOML: {error}. Write each setting as `memory_gib = 64.5`, with no unit; "
            "`graphsdk hardware template` prints an example"
        ) from None
    name = settings.pop("name", default_name)
    problems = list(_problems(settings))
    if not isinstance(name, str):
        problems.append(f"name must be a text in quotes, but it is {name!r:.40}")
    if problems:
        raise ConfigError(f"the hardware file {place} cannot be used:" + "".join(f"\n  {own}" for own in problems))

    def links(kind: str) -> Links:
        return Links(settings[f"links.{kind}.gb_per_s"] * 1e9, settings[f"links.{kind}.latency_us"] * 1e-6)

    peaks = {dtype: settings.get(f"card.tflops.{key}") for key, dtype in PRODUCT_TYPES.items()}
    return Hardware(
        name=name,
        memory_bytes=int(settings["card.memory_gib"] * GIB),
        memory_bytes_per_second=settings["card.memory_gb_per_s"] * 1e9,
        operator_seconds=settings["card.operator_us"] * 1e-6,
        fuses_operators=settings["card.fuses_operators"],
        flops_per_second={dtype: tflops * 1e12 for dtype, tflops in peaks.items() if tflops is not None},
        cards_per_server=settings["server.cards"],
        inside=links("inside"),
        between=links("between") if _BETWEEN.keys() <= settings.keys() else None,
        efficiency=Efficiency(*(settings[f"efficiency.{key}"] for key in Efficiency._fields)),
    )


def _flattened(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _problems(settings: Mapping[str, Any]) -> Iterator[str]:
    wanted = _REQUIRED if _BETWEEN.keys().isdisjoint(settings) else _REQUIRED | _BETWEEN
    missing = [key for key in wanted if key not in settings]
    for key, value in settings.items():
        if key not in _RANGES:
            hint = suggestion(key, missing) or suggestion(key, _RANGES)
            missing = [own for own in missing if repr(own) not in hint]  # One mistake gets one line.
            yield f"there is no setting {key!r}{hint}"
        elif not _RANGES[key].holds(value):
            yield f"{key} must be {_RANGES[key].text}, but it is {value!r:.40}"
    if missing:
        yield f"it lacks {', '.join(missing)}"
    if not any(key.startswith("card.tflops") for key in settings):
        yield "it lacks card.tflops for at least one type, such as card.tflops.fp16"
