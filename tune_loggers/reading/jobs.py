"""Which of other tools' logs are one trial. ``docs/reading.md`` states the rule.

`assign_jobs` decides what the folders and configs can show, and `read_family` what only the steps can.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from itertools import pairwise

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tune_loggers.core.columns import (
    STEP,
    TRIAL,
    as_numpy,
    concatenate,
    floats_under,
    has_column,
    is_config,
    is_metric,
    repeated,
    value_at,
    values_of,
)
from tune_loggers.core.flatten import flatten
from tune_loggers.core.names import CONFIG, EVENTS, ITERATION
from tune_loggers.reading.axis import COLUMNS_FOR_GUESSES
from tune_loggers.reading.configs import config_in_files
from tune_loggers.reading.other_tools import HYDRA, LIGHTNINGS_CONFIG, SEED, configs_among
from tune_loggers.reading.runs import StoredRun
from tune_loggers.reading.sources import Request
from tune_loggers.reading.trial import OWN_STEP, Trial

# A run that is continued has other values of these.
_NO_SETTING = re.compile(r"(.*[/_])?((resume|ckpt|checkpoint)\w*|dir|run_name|uuid)")
_KERAS_HALVES = ("train", "validation")


def assign_jobs(runs: list[StoredRun], folders_above: Callable[[StoredRun], Iterator[StoredRun]]) -> list[StoredRun]:
    """Give each run its ``job`` and ``family``, and return those that are not second logs. Parents come first."""
    members: dict[StoredRun, list[StoredRun]] = defaultdict(list)
    for run in runs:
        has_own_files = run.has_table or configs_among(run.folder.stamps)
        # Without those, a run inside one of event files or of Ray's is a sub-run, such as that of `add_scalars`.
        if run.only_file or run.is_rays or not (has_own_files or run.parent is None or run.parent.is_others_table):
            continue
        above = (one for one in folders_above(run) if _has_jobs_config(one) or one.is_rays or one.has_table)
        run.job = run if _has_jobs_config(run) else next(above, run)
        members[run.job].append(run)
        if run.parent:
            run.parent.children.remove(run)
            run.parent = None
    for job, logs in members.items():
        tables, events = ([run for run in logs if run.has_table == has_table] for has_table in (True, False))
        if job.is_rays:
            job.second_logs = logs
        elif len(tables) == len(events):
            for table, second in zip(tables, events, strict=True):
                table.second_logs = [second]
        elif tables and (job.has_table or HYDRA in job.folder.stamps):
            tables[0].second_logs = events
    _pair_lightnings_loggers([job for job, logs in members.items() if logs == [job]])
    seconds = {second for run in runs for second in run.second_logs}
    for run in runs:
        seconds.update([run] if run.parent in seconds and run.parent.job and run.parent.job.is_rays else [])
    runs = [run for run in runs if run not in seconds]
    families: dict[object, list[StoredRun]] = defaultdict(list)
    for run in runs:
        if run.job:
            run.job.logs_below += 1
            run.family = families[_settings(run) or run.job, run.has_table, _half(run)]
            run.family.append(run)
    return runs


def _has_jobs_config(run: StoredRun) -> bool:
    """Lightning's is written by each logger, not by the job."""
    return bool(set(configs_among(run.folder.stamps)) - {LIGHTNINGS_CONFIG})


def _pair_lightnings_loggers(runs: list[StoredRun]) -> None:
    """With no job's config above them, ``csv/version_0`` and ``tensorboard/version_0`` are one if theirs agree."""
    own = [run for run in runs if LIGHTNINGS_CONFIG in run.folder.stamps]
    places = {run: (run.folder.parent.parent, run.folder.name, _settings(run)) for run in own}
    tables = {places[run]: run for run in own if run.has_table}
    for run in own:
        if not run.has_table and places[run] in tables:
            tables[places[run]].second_logs.append(run)


def _settings(run: StoredRun) -> str:
    pairs = flatten(config_in_files(run) or {}).items()
    return ", ".join(sorted(f"{key}={value!r}" for key, value in pairs if not _NO_SETTING.fullmatch(key)))


def _half(run: StoredRun) -> str | None:
    return run.folder.name if run.folder.name in _KERAS_HALVES else None


def read_family(runs: Sequence[StoredRun], read: Callable[..., Trial | None], request: Request) -> list[Trial]:
    """The trials of runs that have one config. ``read(run, request)`` gives a run's own rows."""
    trials = []
    for run in runs:
        if (trial := read(run, request)) is None:
            continue
        if not run.is_foreign:
            trials.append(trial)
            continue
        if _goes_back(trial):  # Any of its columns may show why.
            trial = read(run, request.with_all_columns()) or trial
        if len(seeds := _by_seed(trial)) == 1:
            seconds = _continued(list(filter(None, (read(second, request) for second in run.second_logs))), request)
            trials.append(reduce(_with_second_log, seconds, _without_restarts(trial, request)))
        else:
            trials += [_without_restarts(one, request) for one in seeds]
    trials = _continued(trials, request)
    return [_finished(trial, trials) if trial.run.is_foreign else trial for trial in trials]


def _own_steps(trial: Trial) -> NDArray[np.float64]:
    """The tool's own, whichever x axis was asked for. NaN if the rows are only counted."""
    return floats_under(trial.table, OWN_STEP)


def _goes_back(trial: Trial) -> bool:
    """In event files, and with Ray's counters, the restarts have been dealt with."""
    is_done = list(trial.run.logs) == [EVENTS] or has_column(trial.table, ITERATION)
    return not is_done and bool((np.diff(_own_steps(trial)) < 0).any())


def _by_seed(trial: Trial) -> list[Trial]:
    """A ``seed`` column splits a file, unless it is a seed for each episode: then no two seeds share a step."""
    name = next((name for name in trial.table.schema.names if name.lower() == SEED), None)
    if name is None or trial.table[name].null_count:
        return [trial]
    seeds, steps = np.array(values_of(trial.table[name]), object), _own_steps(trial)
    distinct, is_counted = dict.fromkeys(seeds), np.isnan(steps).all()
    share_steps = len(set(zip(seeds, steps, strict=True))) > len(set(steps))
    if len(distinct) < 2 or not (len(distinct) <= len(seeds) / 2 if is_counted else share_steps):
        return [trial]
    trials = []
    for seed in distinct:
        table = trial.table.filter(seeds == seed)
        table = table.drop_columns([one for one in (name, f"{CONFIG}/{SEED}") if has_column(table, one)])
        if trial.step_key is None:
            table = table.set_column(1, STEP, pa.array(np.arange(1, table.num_rows + 1)))
        table = table.append_column(f"{CONFIG}/{SEED}", repeated(seed, table.num_rows))
        trials.append(trial._replace(name=f"{trial.name}/{SEED}={seed}", table=table, is_one_of_a_file=True))
    return trials


def _metrics(table: pa.Table) -> list[str]:
    names = filter(is_metric, table.schema.names)
    return [name for name in names if name != OWN_STEP and name.lower() not in COLUMNS_FOR_GUESSES]


def _has_values(table: pa.Table, names: Sequence[str]) -> NDArray[np.bool_]:
    """A matrix with a row for each of these columns."""
    return np.array([as_numpy(table[name].is_valid()) for name in names], bool).reshape(len(names), table.num_rows)


def _without_restarts(trial: Trial, request: Request) -> Trial:
    """Where the step goes back, the later rows supersede the earlier ones of the same metrics from that step on."""
    if not _goes_back(trial):
        return trial
    table, steps = trial.table, _own_steps(trial)
    starts = np.flatnonzero(np.diff(steps) < 0) + 1
    if (np.diff(floats_under(table, "epoch"))[starts - 1] > 0).all():  # The step starts again with each epoch.
        return trial
    stretches = [slice(start, end) for start, end in pairwise([0, *starts.tolist(), len(steps)])]
    keep, has_values = np.ones(len(steps), bool), _has_values(table, _metrics(table))
    for later in stretches[1:]:
        earlier = slice(later.start)
        has_its_metrics = has_values[has_values[:, later].any(axis=1), earlier].any(axis=0)
        if has_its_metrics.any() and not np.isin(steps[later], steps[earlier]).any():
            trial.run.warn(next(iter(trial.run.logs.values()))[0], "seems to have been sorted, so no row is superseded")
            return trial
        keep[earlier] &= ~(has_its_metrics & (steps[earlier] >= steps[later.start]))
    if keep.all():
        return trial
    for name in _metrics(table) if min(one.stop - one.start for one in stretches) > 1 else ():
        values = [table[name][one].unique().to_pylist() for one in stretches]
        if all(len(own) == 1 for own in values) and values.count(values[0]) < len(values):
            return trial._replace(doubt=f"its steps start again with each {name!r}, so it may be several runs")
    if (steps[starts] <= steps[0]).sum() > 1:
        trial = trial._replace(doubt="its steps start again several times, so it may be several runs")
    if request.all_rows:
        return trial
    return trial.only(keep)._replace(superseded=trial.superseded + int((~keep).sum()))


def _with_second_log(trial: Trial, second: Trial) -> Trial:
    """Add what only the second log has: some metrics, or the config."""
    # Lightning logs this one only to give TensorBoard's HParams table a column.
    names = [name for name in _metrics(second.table) if name not in trial.logged and name != "hp_metric"]
    configs = ([name for name in one.table.schema.names if is_config(name)] for one in (trial, second))
    owner, keys = next(((one, own) for one, own in zip((trial, second), configs, strict=True) if own), (trial, []))
    table = trial.table.drop_columns(keys if owner is trial else [])
    if names:
        shared = [
            name
            for name in second.table.schema.names
            if name not in _metrics(second.table) and name in table.schema.names
        ]
        rows = second.table.select([*shared, *names]).filter(_has_values(second.table, names).any(axis=0))
        table = concatenate([table, rows])
        table = table.take(np.argsort(floats_under(table, OWN_STEP), kind="stable"))
    for key in keys:
        table = table.append_column(key, repeated(value_at(owner.table[key], 0), table.num_rows))
    return trial._replace(table=table, logged={*trial.logged, *second.logged}, others=(*trial.others, second.run))


def _continued(trials: list[Trial], request: Request) -> list[Trial]:
    """Join each run to the one that it goes on from, if there is exactly one."""
    if len(trials) < 2:
        return trials
    joined: list[Trial] = []
    for trial in sorted(trials, key=lambda trial: np.nan_to_num(_own_steps(trial)[0])):
        found = [one for one in joined if _goes_on_from(trial, one)]
        found = [one for one in found if one.run.folder.parent == trial.run.folder.parent] or found
        found = [one for one in found if _own_steps(one)[-1] < _own_steps(trial)[-1]] or found
        if len(found) != 1:
            doubt = f"it may go on from {' or from '.join(one.name for one in found)}" if found else trial.doubt
            joined.append(trial._replace(doubt=doubt))
            continue
        (earlier,) = found
        keep = (_own_steps(earlier) < _own_steps(trial)[0]) | request.all_rows
        joined[[one.name for one in joined].index(earlier.name)] = earlier._replace(
            table=concatenate([earlier.table.filter(keep), trial.table]),
            superseded=earlier.superseded + trial.superseded + int((~keep).sum()),
            others=(*earlier.others, trial.run, *trial.others),
            doubt=earlier.doubt or trial.doubt,
        )
    return joined


def _goes_on_from(later: Trial, earlier: Trial) -> bool:
    """A run of its own would have logged before this step, unless it merely logs less often."""
    steps, earlier_steps = np.unique(_own_steps(later)), np.unique(_own_steps(earlier))
    if later.is_one_of_a_file or earlier.is_one_of_a_file or len(steps) + len(earlier_steps) < 3:
        return False
    stride = np.diff(steps).max() if len(steps) > 1 else np.inf
    return bool(steps[0] > earlier_steps[-1] or steps[0] - earlier_steps[0] > stride)


def _finished(trial: Trial, family: Sequence[Trial]) -> Trial:
    """A trial that has all of its job's logs is named by the job's folder."""
    job, table = trial.run.job, trial.table
    if job and sum(one.job is job and bool(one.family) for one in (trial.run, *trial.others)) == job.logs_below:
        trial = trial._replace(name=job.name + trial.name.removeprefix(trial.run.name), home=job)
    elif job and sum(one.run.job is job for one in family) > 1 and not trial.is_one_of_a_file:
        trial = trial._replace(
            doubt=trial.doubt or f"no file tells it from the other logs with the config of {job.name}"
        )
    table = table.drop_columns([OWN_STEP] * has_column(table, OWN_STEP))
    return trial._replace(table=table.set_column(0, TRIAL, repeated(trial.name, table.num_rows)))
