"""How the result of a search is printed."""

import dataclasses

from graphsdk.planning.charts import text_chart
from graphsdk.planning.figures import Figures
from graphsdk.planning.report import verdicts
from graphsdk.planning.search import Pick, SearchResult
from graphsdk.planning.timeline import ATTENTION, OTHER_OPERATORS, PRODUCTS
from graphsdk.support.text import format_bytes, format_seconds
from graphsdk.transforms.shard.schemes.settings import Scheme

_COMPUTING = (PRODUCTS, ATTENTION, OTHER_OPERATORS)


def flags_of(scheme: Scheme) -> str:
    """Return the flags of `graphsdk plan` and `graphsdk shard` that choose a scheme."""
    flags = []
    for name, value in dataclasses.replace(scheme, cuts=None).keywords().items():
        flag = "--" + name.replace("_", "-")
        flags.append(flag if value is True else f"{flag} {value}")
    return " ".join(flags) or "--tp 1"


def reason_for(pick: Pick, best: Pick) -> str:
    """Return why a split is the fastest, why it is slower than that one, or what it lacks."""
    figures = pick.figures
    assert figures.hardware is not None and figures.seconds and best.figures.seconds
    if not figures.fits:
        return _what_it_lacks(figures, figures.hardware.memory_bytes)
    parts = figures.seconds_by_part()
    if pick is best:
        computing = sum(parts.pop(part, 0) for part in _COMPUTING)
        losses = sorted(parts, key=parts.__getitem__, reverse=True)[:2]
        lost = " and ".join(f"{parts[part] / figures.seconds:.0%} to {part}" for part in losses)
        return f"the fastest: it computes for {computing / figures.seconds:.0%} of the time" + (
            lost and f", and loses {lost}"
        )
    of_best = best.figures.seconds_by_part()
    extra = {part: seconds - of_best.get(part, 0) for part, seconds in parts.items()}
    cause = max(extra, key=extra.__getitem__)
    slower = f"{figures.seconds / best.figures.seconds - 1:.1%} slower"
    why = _why_it_computes_longer(pick, best) if cause in _COMPUTING else ""
    return f"{slower}: it spends {format_seconds(extra[cause])} more on {cause}{why}"


def _why_it_computes_longer(pick: Pick, best: Pick) -> str:
    if pick.scheme.recompute not in (None, best.scheme.recompute):
        return ", since it recomputes"
    return ", since its ranks' shares are less even" if _imbalance(pick) > _imbalance(best) else ""


def _imbalance(pick: Pick) -> float:
    flops = [rank.flops for rank in pick.figures.ranks]
    return max(flops) * len(flops) / (sum(flops) or 1)


def _what_it_lacks(figures: Figures, card_bytes: int) -> str:
    parts = figures.memory_by_part()
    largest = max(parts, key=parts.__getitem__)
    return (
        f"it lacks {format_bytes(figures.memory_bytes - card_bytes)} a card, and {format_bytes(parts[largest])} of "
        f"its memory is {largest}; use more cards, or a smaller dtype, batch or length"
    )


def search_text(result: SearchResult) -> str:
    best = result.picks[0]
    splits = f"{result.tried} split{'s' if result.tried > 1 else ''} of {len(best.figures.ranks)} cards"
    lines = [f"of {splits}, " + ("the fastest that fit are:" if best.figures.fits else "none fits. The nearest is:")]
    for number, pick in enumerate(result.picks, start=1):
        amounts = f"{format_seconds(pick.figures.seconds or 0)}, {format_bytes(pick.figures.memory_bytes)}"
        lines += [f"  {number}  {flags_of(pick.scheme)}", f"     {amounts}; {reason_for(pick, best)}"]
    notes = [f"note: {note}" for note in best.figures.notes()]
    return "\n".join([*lines, text_chart([pick.figures for pick in result.picks]), *notes, *verdicts(best.figures)])
