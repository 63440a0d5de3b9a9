"""Where to search next: for each searched parameter, whether to widen, narrow or keep its range."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from tune_loggers.analysis.importance import (
    Cause,
    Columns,
    cut_short_note,
    features_of,
    find_causes,
    has_outcome,
    is_log_scaled,
    is_lost,
    is_numeric,
    ran_to_its_end,
    ranks_by_task,
    samples_of,
)
from tune_loggers.analysis.ranking import Ranking
from tune_loggers.analysis.scores import sample_of
from tune_loggers.analysis.seeds import identity, is_seed
from tune_loggers.analysis.space import Domain, comparable, excludes_high, search_space_of, setting_at
from tune_loggers.analysis.statistics import LEVEL, Matrix, Sample, compare, find_evident, ranks_of
from tune_loggers.core.columns import CONFIG_PREFIX
from tune_loggers.core.text import counted, figure, in_words, listed

WIDEN, NARROW, KEEP = "widen", "narrow", "keep"

_MIN_TRIALS, _TRIALS_PER_PARAMETER = 12, 3
_RESAMPLES = 200
# All as shares of a range: what counts as its edge; the margin kept around good trials; how far it is widened at an
# edge; and how much must go for narrowing to be worth it.
_EDGE, _MARGIN, _WIDENING, _WORTH_NARROWING = 0.05, 0.05, 0.6, 0.15
_BEST_SHARE, _NEAR_AN_END = 0.12, 0.25
_AT_MOST_ONE = re.compile(r"gamma|lambda|momentum|beta|dropout|prob|tau|discount|decay|ratio|frac", re.IGNORECASE)


class Advice(NamedTuple):
    parameter: str
    action: str
    domain: Domain
    reason: str


@dataclass
class Suggestion:
    advice: list[Advice]
    #: All that is to be searched, seeds too, by flat key.
    space: dict[str, Domain]
    #: A nested config that has every key.
    config: dict[str, Any]
    verdict: str
    caveats: list[str]


def suggest(ranking: Ranking) -> Suggestion:
    tried = list(filter(has_outcome, ranking.scores))
    members = [member for row in ranking.board.rows for member in row.members]
    if len({score.trial.sweep for score in members}) > 1 and ranking.board.keys.are_sweeps_unrelated:
        raise ValueError("These sweeps have little in common; give the path of one.")
    space, config, caveats = search_space_of([score.trial for score in members], ranking.grouping.ignored)
    seeds = [key for key in space if is_seed(CONFIG_PREFIX + key) or CONFIG_PREFIX + key in ranking.grouping.ignored]
    searched = {key: domain for key, domain in space.items() if key not in seeds}
    configs = [score.trial.nested_config for score in tried]
    columns = {key: [comparable(setting_at(own, key)) for own in configs] for key in searched}
    causes, caveats = find_causes(columns, tried), caveats + cut_short_note(tried)
    whole = [at for at, score in enumerate(tried) if ran_to_its_end(score)]
    tried, columns = [tried[at] for at in whole], {key: [own[at] for at in whole] for key, own in columns.items()}
    costs = [math.inf if is_lost(s) else ranking.criterion.sign * sample_of([s.value]).mean for s in tried]
    needed, count = max(_MIN_TRIALS, _TRIALS_PER_PARAMETER * len(searched)), len(samples_of(columns, len(tried)))
    if not searched:
        advice, verdict = [], "No parameter was searched, so there is nothing to suggest."
    elif any(score.has_exploits for score in ranking.scores):
        advice = [Advice(key, KEEP, domain, "Under PBT, no trial kept one value.") for key, domain in searched.items()]
        verdict = "Keep the space: under PBT the trials share their weights, so they say nothing about the ranges."
    elif count < needed:
        advice = [Advice(key, KEEP, domain, "There are too few trials to say.") for key, domain in searched.items()]
        unit = "trial" if count == len(tried) else "config"
        which = "of full length" if any(score.is_cut_short for score in ranking.scores) else "with a value"
        verdict = f"Keep the space: {counted(count, unit)} {which} are too few; advice needs at least {needed}."
    else:
        ranks = ranks_by_task(np.array(costs), tried, ranking.grouping)
        advice = advise(searched, columns, ranks, causes, [is_lost(s) for s in tried])
        changes = {action: [one.parameter for one in advice if one.action == action] for action in (WIDEN, NARROW)}
        verdict = "; ".join(f"{action} {in_words(keys)}" for action, keys in changes.items() if keys)
        verdict = f"{verdict[0].upper()}{verdict[1:]}." if verdict else "Keep the space: nothing shows a better one."
    return Suggestion(advice, space | {one.parameter: one.domain for one in advice}, config, verdict, caveats)


def advise(
    space: dict[str, Domain], columns: Columns, costs: Matrix, causes: Sequence[Cause], is_lost: Sequence[bool]
) -> list[Advice]:
    """A range changes only if its parameter has an evident effect on ``costs`` (lower is better), or loses trials."""
    is_covered = [any(cause.covers(columns[cause.parameter][at]) for cause in causes) for at in range(len(is_lost))]
    kept = [at for at, lost in enumerate(is_lost) if not (lost or is_covered[at])]
    healthy = {key: [values[at] for at in kept] for key, values in columns.items()}
    samples, ranks = samples_of(healthy, len(kept)), ranks_of(costs[kept])
    values = {key: [own[sample[0]] for sample in samples] for key, own in healthy.items()}
    results = ranks_of(np.array([ranks[sample].mean() for sample in samples]))
    features = features_of(values) if len(samples) >= _MIN_TRIALS else {}
    found = find_evident(list(features.values()), results).tolist() if features else []
    evident = list(compress(features, found))
    effects = _effects({key: features[key].inputs for key in evident}, results)
    advice = []
    for key, domain in space.items():
        own = [cause for cause in causes if cause.parameter == key]
        safe, reasons = _without_lost_region(domain, own, healthy[key]), [cause.text for cause in own]
        applies = np.array([value is not None for value in values[key]], bool)
        action = KEEP
        if key in effects and "values" in safe:
            action, safe, reason = _for_choices(key, safe, values[key], effects[key], own)
        elif key in effects and is_numeric(values[key]):
            numbers = np.array([value for value in values[key] if value is not None], float)
            action, safe, reason = _for_a_range(key, safe, numbers, effects[key][applies], own)
        else:
            reason = "" if own else "There is no evidence that it matters within this range."
        action = NARROW if own and action == KEEP else action
        advice.append(Advice(key, action, safe, " ".join([*reasons, reason]).strip()))
    return advice


def _effects(inputs: dict[str, Matrix], results: Matrix) -> dict[str, Matrix]:
    """For each parameter, the results minus the other parameters' effects, as an additive model estimates them."""
    bases = {key: _cubic_basis(own[:, 0]) if own.shape[1] == 1 else own for key, own in inputs.items()}
    if not bases:
        return {}
    weights = np.linalg.lstsq(np.hstack([np.ones((len(results), 1)), *bases.values()]), results, rcond=None)[0][1:]
    parts = np.split(weights, np.cumsum([basis.shape[1] for basis in bases.values()])[:-1])
    fitted = {key: basis @ part for (key, basis), part in zip(bases.items(), parts, strict=True)}
    return {key: results - sum(fitted.values()) + own for key, own in fitted.items()}


def _cubic_basis(positions: Matrix) -> Matrix:
    """A basis of cubic curves, which can fit one lopsided optimum. The positions are from -1 to 1."""
    return np.asarray(np.polynomial.legendre.legvander(positions, 3)[:, 1:], float)


def _without_lost_region(domain: Domain, causes: Sequence[Cause], healthy: Sequence[Any]) -> Domain:
    """The domain without the values that lose trials. A range ends at the furthest value of a healthy trial."""
    numbers = [value for value in healthy if type(value) in (int, float)]
    for cause in causes:
        if "values" in domain:
            domain = domain | {"values": [value for value in domain["values"] if not cause.covers(comparable(value))]}
        elif numbers and cause.relation == ">=":
            domain = domain | {"high": max(numbers) + excludes_high(domain)}
        elif numbers and cause.relation == "<=":
            domain = domain | {"low": min(numbers)}
    return domain


def _widest_range(
    key: str, low: float, high: float, is_log: bool, is_whole: bool, causes: Sequence[Cause]
) -> list[float]:
    """How far a range may grow: not into where trials were lost, nor past 0, nor past 1 for what may be a share."""
    is_share = not is_whole and low >= 0 and high <= 1 and (not is_log or _AT_MOST_ONE.search(key))
    limits = [
        min(low, 1) if is_whole and low >= 0 else 0 if low >= 0 else -math.inf,
        1 if is_share else 0 if high <= 0 else math.inf,
    ]
    relations = {cause.relation for cause in causes}
    return [low if "<=" in relations else limits[0], high if ">=" in relations else limits[1]]


def _for_a_range(
    key: str, domain: Domain, values: Matrix, effect: Matrix, causes: Sequence[Cause]
) -> tuple[str, Domain, str]:
    is_whole, is_log = domain["kind"] == "randint", domain["kind"] == "loguniform" or bool(domain.get("log"))
    old = [domain["low"], domain["high"] - excludes_high(domain)]
    if old[0] >= old[1]:
        return KEEP, domain, ""
    scale, unscale = (np.log, np.exp) if is_log else (np.asarray, np.asarray)
    start, span = scale(old[0]), scale(old[1]) - scale(old[0])
    positions = (scale(values.clip(*old)) - start) / span
    ends, peak = _good_region(positions, effect)
    limits = _widest_range(key, old[0], old[1], is_log, is_whole, causes)
    # A scheduler may have left no trial of full length near an end, so that nothing is known of it.
    is_at_edge = [peak - _EDGE <= positions.min() < _NEAR_AN_END, peak + _EDGE >= positions.max() > 1 - _NEAR_AN_END]
    widens = [is_at_edge[side] and limits[side] != old[side] for side in (0, 1)]
    ends = [-_WIDENING if widens[0] else max(ends[0], 0), 1 + _WIDENING if widens[1] else min(ends[1], 1)]
    end_name = "low" if is_at_edge[0] else "high"
    bounded = f"The best trials lie at the {end_name} end, which cannot move" if any(is_at_edge) else ""
    if not any(widens) and ends[1] - ends[0] > 1 - _WORTH_NARROWING:
        return KEEP, domain, f"{bounded or 'It matters, but good trials are spread over most of the range'}."
    # A range of positive numbers, such as learning rates, must not come to include 0.
    limits[0] = old[0] / 10 if limits[0] == 0 < old[0] and not is_log else limits[0]
    new = [min(max(float(unscale(start + end * span)), limits[0]), limits[1]) for end in ends]
    step = domain.get("q", 1 if is_whole else None)
    low, high = (old[side] if ends[side] == side else _rounded(new, side, step, is_log, limits) for side in (0, 1))
    if not any(widens):
        low, high = max(low, old[0]), min(high, old[1])
    if [low, high] == old or low >= high:
        return KEEP, domain, "It matters, but the results do not support a narrower range."
    reason = f"{bounded}; trials far from it" if bounded else f"Trials outside {figure(low)} to {figure(high)}"
    reason = f"The best trials lie at the {end_name} end of the range." if any(widens) else f"{reason} did worse."
    return WIDEN if any(widens) else NARROW, domain | {"low": low, "high": high + excludes_high(domain)}, reason


def _good_region(positions: Matrix, effect: Matrix) -> tuple[list[float], float]:
    """The part of a range that holds the best trials and every plausible optimum, and the likeliest optimum.

    All are positions in the range, from 0 to 1.
    """
    grid, random = np.linspace(0, 1, 101), np.random.default_rng(0)
    design, on_grid = (np.column_stack([np.ones(len(at)), _cubic_basis(2 * at - 1)]) for at in (positions, grid))
    seen = (positions.min() - _EDGE <= grid) & (grid <= positions.max() + _EDGE)
    weights = np.vstack([np.ones(len(effect)), random.exponential(size=(_RESAMPLES, len(effect)))])  # A bootstrap.
    weighted = design.T * weights[:, None, :]
    fits = np.linalg.pinv(weighted @ design) @ (weighted @ effect)[:, :, None]
    peaks = grid[seen][(on_grid[seen] @ fits)[:, :, 0].argmin(axis=1)]
    best = positions[np.argsort(effect)[: max(round(_BEST_SHARE * len(effect)), 5)]]
    good = np.concatenate([np.quantile(peaks, [0.05, 0.95]), best])
    low, high = good.min() - _MARGIN, good.max() + _MARGIN
    # A side is cut only where there are trials to show that it is worse.
    return [low if positions.min() < low else 0, high if positions.max() > high else 1], float(peaks[0])


def _rounded(ends: Sequence[float], side: int, step: float | None, is_log: bool, limits: Sequence[float]) -> float:
    """One end of a range, moved outwards to a multiple of ``step``, or else to two significant digits."""
    size = ends[side] if is_log and ends[1] > 2 * ends[0] else min(ends[1] - ends[0], abs(ends[side]) or math.inf)
    unit = step or 10.0 ** (math.floor(math.log10(size or 1)) - 1)
    multiple = (math.ceil if side else math.floor)(round(ends[side] / unit, 9))
    multiple += (multiple * unit < limits[0] or (multiple <= 0 < ends[0])) - (multiple * unit > limits[1])
    return multiple * unit if isinstance(unit, int) else float(f"{multiple * unit:.12g}")


def _for_choices(
    key: str, domain: Domain, values: Sequence[Any], effect: Matrix, causes: Sequence[Cause]
) -> tuple[str, Domain, str]:
    """Drop the values that are clearly worse than the best one. If that is a number at an end, add the next."""
    choices, kinds = domain["values"], list(map(identity, values))
    samples = [Sample(effect[[kind == identity(comparable(one)) for kind in kinds]].tolist()) for one in choices]
    best = min(range(len(choices)), key=lambda at: samples[at].mean if samples[at].count > 1 else math.inf)
    tests = [compare(samples[best], sample) for sample in samples]
    is_worse = [test.difference < 0 and test.p_value < LEVEL / max(len(choices) - 1, 1) for test in tests]
    kept = [one for one, worse in zip(choices, is_worse, strict=True) if not worse]
    dropped = listed([figure(one) for one, worse in zip(choices, is_worse, strict=True) if worse])
    others = "value ({}) did" if sum(is_worse) == 1 else "values ({}) did"
    reason = f"The other {others.format(dropped)} clearly worse than {figure(choices[best])}." if dropped else ""
    if dropped and (beyond := _next_value(key, choices, choices[best], causes)) is not None:
        reason = f"Add {figure(beyond)}, since the best value, {figure(choices[best])}, is at an end. {reason}"
        return WIDEN, domain | {"values": sorted([*kept, beyond])}, reason
    if dropped:
        return NARROW, domain | {"values": kept}, f"Keep only {listed(list(map(figure, kept)))}. {reason}"
    return KEEP, domain, "It matters, but no value is clearly worse."


def _next_value(key: str, choices: Sequence[Any], best: Any, causes: Sequence[Cause]) -> float | None:
    """The next number beyond ``best``, if that is the lowest or the highest of the choices."""
    are_numbers = all(type(one) in (int, float) and math.isfinite(one) for one in choices)
    if not are_numbers or min(choices) < best < max(choices):
        return None
    neighbour = min((one for one in choices if one != best), key=lambda one: abs(one - best))
    is_whole, is_log = all(type(one) is int for one in choices), is_log_scaled(choices)
    low, high = _widest_range(key, min(choices), max(choices), is_log, is_whole, causes)
    beyond = best * best / neighbour if is_log else 2 * best - neighbour
    if not (low <= beyond <= high if is_whole else low < beyond < high):
        beyond = (best + (high if best > neighbour else low)) / 2
    beyond = round(beyond) if is_whole else float(f"{beyond:.4g}")
    return None if beyond in choices or sorted(choices) == [0, 1] else beyond
