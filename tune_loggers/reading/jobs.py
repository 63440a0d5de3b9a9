"""Which of other tools' logs are one trial. ``docs/reading.md`` states the rule.

A *job* is a folder with a config file and logs below it. A *family* is the runs that have one config.
`assign_jobs` finds both from the folders and configs. `read_family` then joins or splits runs by their steps.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tune_loggers.core.columns import (
    STEP,
    TRIAL,
    as_numpy,
    concatenate,
    config_at,
    floats_under,
    has_column,
    is_metric,
    repeated,
    values_of,
)
from tune_loggers.core.flatten import flatten
from tune_loggers.core.names import CONFIG, EVENTS, ITERATION
from tune_loggers.core.values import grouped
from tune_loggers.formats.other_tools import HYDRA, LIGHTNINGS_CONFIG, LOGGERS_FOLDER, SEED, configs_among
from tune_loggers.reading.axis import COLUMNS_FOR_GUESSES
from tune_loggers.reading.configs import config_in_files
from tune_loggers.reading.runs import StoredRun
from tune_loggers.reading.sources import Request
from tune_loggers.reading.trial import OWN_STEP, Trial

# These keys are ignored when configs are compared, since they change when a run is continued.
_NO_SETTING = re.compile(
    r"(.*/)?(resume\w*|ckpt(_path)?|checkpoint_path|run_name|uuid|(output|out|log|logging|save|work|run|default_root)_?dir)"
)
_KERAS_HALVES = ("train", "validation")
# Lightning logs this only to give TensorBoard's HParams table a column.
_PLACEHOLDER = "hp_metric"


def assign_jobs(runs: list[StoredRun], folders_above: Callable[[StoredRun], Iterator[StoredRun]]) -> list[StoredRun]:
    """Give each run its ``job`` and ``family``, and return those that are not second logs. Parents come first."""
    members: dict[StoredRun, list[StoredRun]] = defaultdict(list)
    for run in runs:
        has_own_files = run.has_table or configs_among(run.folder.stamps)
        # Bare event files inside Ray's trial or another run of events are a sub-run, such as `add_scalars` makes.
        is_sub_run = not has_own_files and run.parent and (run.parent.is_rays or not run.parent.has_table)
        if run.only_file or run.is_rays or is_sub_run:
            continue
        above = (one for one in folders_above(run) if _has_jobs_config(one) or one.is_rays or one.has_table)
        run.job = run if _has_jobs_config(run) else next(above, run)
        members[run.job].append(run)
        if run.parent:
            run.parent.children.remove(run)
            run.parent = None
    for job, logs in members.items():
        if job.is_rays:
            job.second_logs = logs
        else:
            _pair_loggers(job, logs)
    _pair_lightnings_loggers([job for job, logs in members.items() if logs == [job]])
    seconds = {second for run in runs for second in run.second_logs}
    for run in runs:  # Inside Ray's trial, the sub-runs of a second log go with it.
        if run.parent in seconds and run.parent.job and run.parent.job.is_rays:
            seconds.add(run)
    runs = [run for run in runs if run not in seconds]
    families: dict[object, list[StoredRun]] = defaultdict(list)
    for run in runs:
        if run.job:
            run.job.logs_below += 1
            run.family = families[_settings(run) or run.job, run.has_table, _half(run)]
            run.family.append(run)
    return runs


def _has_jobs_config(run: StoredRun) -> bool:
    """Whether the folder has a config file. Not Lightning's ``hparams.yaml``, which each logger writes anew."""
    return bool(set(configs_among(run.folder.stamps)) - {LIGHTNINGS_CONFIG})


def _pair_loggers(job: StoredRun, logs: list[StoredRun]) -> None:
    """Make event files a second log of the text log with their config, if the folders show that both are one run."""
    tables = grouped((run for run in logs if run.has_table), _settings)
    for second in filter(lambda run: not run.has_table, logs):
        alike = tables.get(_settings(second), [])
        if not (alike or second.own_config):
            alike = [run for run in logs if run.has_table]
        is_loggers = (
            job.has_table
            or HYDRA in job.folder.stamps
            or LOGGERS_FOLDER.search(second.folder.path.removeprefix(job.folder.path))
        )
        owners = [run for run in alike if run.folder.name == second.folder.name] or (alike if is_loggers else [])
        if len(owners) == 1:
            owners[0].second_logs.append(second)


def _pair_lightnings_loggers(runs: list[StoredRun]) -> None:
    """Without a job's config, ``csv/version_0`` and ``tensorboard/version_0`` are one run if their configs agree."""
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
    trials, earlier_runs = [], []
    for run in runs:
        if (trial := read(run, request)) is None:
            continue
        if not run.is_foreign:
            trials.append(trial)
            continue
        if _goes_back(trial):  # Any of its columns may show why.
            trial = read(run, request.with_all_columns()) or trial
        if len(seeds := _by_seed(trial)) > 1:
            trials += [_without_restarts(one, request) for one in seeds]
            continue
        trial = _without_restarts(trial, request)
        # A run that is started again in one folder replaces the table, so only the latest events belong to that.
        logs = sorted(run.second_logs, key=lambda one: (_half(one) or "", max(one.logs.get(EVENTS, [""]))))
        for second in reversed(_continued([one for log in logs if (one := read(log, request))], request)):
            is_earlier_run = trial.others and not _half(second.run) and _names(second) <= set(trial.logged)
            if is_earlier_run:
                earlier_runs.append(second)
            else:
                trial = _with_second_log(trial, second)
        trials.append(trial)
    trials = _with_other_stages(_continued(trials, request)) + earlier_runs[::-1]
    return [_finished(trial, trials) if trial.run.is_foreign else trial for trial in trials]


def _names(trial: Trial) -> set[str]:
    """The names of a trial's metrics, whether or not they were read."""
    return set(filter(_is_measured, trial.logged))


def _is_measured(name: str) -> bool:
    return is_metric(name) and name not in (OWN_STEP, _PLACEHOLDER) and name.lower() not in COLUMNS_FOR_GUESSES


def _goes_back(trial: Trial) -> bool:
    """Whether its step ever decreases. False for event files and Ray's counters, whose restarts are handled."""
    is_done = list(trial.run.logs) == [EVENTS] or has_column(trial.table, ITERATION)
    return not is_done and bool((np.diff(trial.numbers(OWN_STEP)) < 0).any())


def _by_seed(trial: Trial) -> list[Trial]:
    """A ``seed`` column splits a file, unless it is a seed for each episode: then the steps go on across seeds."""
    name = next((name for name in trial.table.schema.names if name.lower() == SEED), None)
    if name is None or trial.table[name].null_count:
        return [trial]
    seeds, steps = np.array(values_of(trial.table[name]), object), trial.numbers(OWN_STEP)
    distinct, is_counted = dict.fromkeys(seeds), np.isnan(steps).all()
    start_anew = (np.diff(steps) <= 0)[seeds[1:] != seeds[:-1]].any()
    if len(distinct) < 2 or not (len(distinct) <= len(seeds) / 2 if is_counted else start_anew):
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
    return list(filter(_is_measured, table.schema.names))


def _has_values(table: pa.Table, names: Sequence[str]) -> NDArray[np.bool_]:
    """Which cells have a value, as a matrix with a row for each of these columns."""
    return np.array([as_numpy(table[name].is_valid()) for name in names], bool).reshape(len(names), table.num_rows)


def _without_restarts(trial: Trial, request: Request) -> Trial:
    """Where a metric's step goes back, the later rows supersede the earlier ones from that step on."""
    if not _goes_back(trial):
        return trial
    table, steps, epochs = trial.table, trial.numbers(OWN_STEP), trial.numbers("epoch")
    if ((np.diff(steps) < 0) & (np.diff(epochs) > 0)).any():  # The step starts again with each epoch.
        steps = steps + np.nan_to_num(epochs) * (np.ptp(steps) + 1)
    keep, starts, has_values = np.ones(len(steps), bool), list[int](), _has_values(table, _metrics(table))
    reached = np.full(len(has_values), -np.inf)  # by each metric, since each may have steps of its own
    for start, end in pairwise([0, *(np.flatnonzero(np.diff(steps) < 0) + 1).tolist(), len(steps)]):
        own = np.where(has_values[:, start:end], steps[start:end], np.nan)
        firsts = np.fmin.reduce(own, axis=1)
        if (goes_back := firsts <= reached).any():
            if not np.isin(steps[start:end], steps[:start]).any():
                first_log = next(iter(trial.run.logs.values()))[0]
                trial.run.warn(first_log, "seems to have been sorted, so no row is superseded")
                return trial
            keep[:start] &= steps[:start] < (restart := firsts[goes_back].min())
            reached, starts = np.minimum(reached, np.nextafter(restart, -np.inf)), [*starts, start]
        reached = np.fmax(reached, np.fmax.reduce(own, axis=1))
    if not starts:
        return trial
    stretches = [slice(start, end) for start, end in pairwise([0, *starts, len(steps)])]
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
    names = [name for name in _metrics(second.table) if name not in trial.logged]
    config = config_at(trial.table, 0) or config_at(second.table, 0)
    table = trial.table.select([name for name in trial.table.schema.names if name not in config])
    if names:
        known = set(table.schema.names)
        shared = [name for name in second.table.schema.names if name in known and not _is_measured(name)]
        rows = second.table.select([*shared, *names]).filter(_has_values(second.table, names).any(axis=0))
        table = concatenate([table, rows])
        table = table.take(np.argsort(floats_under(table, OWN_STEP), kind="stable"))
    for key, value in config.items():
        table = table.append_column(key, repeated(value, table.num_rows))
    return trial._replace(
        table=table, logged={*trial.logged, *second.logged}, others=(*trial.others, second.run, *second.others)
    )


def _continued(trials: list[Trial], request: Request) -> list[Trial]:
    """Join each run to the one that it goes on from, if there is exactly one."""
    if len(trials) < 2:
        return trials
    joined: list[Trial] = []
    for trial in sorted(trials, key=lambda trial: np.nan_to_num(trial.numbers(OWN_STEP)[0])):
        found = [one for one in joined if _goes_on_from(trial, one)]
        found = [one for one in found if one.run.folder.parent == trial.run.folder.parent] or found
        found = [one for one in found if one.numbers(OWN_STEP)[-1] < trial.numbers(OWN_STEP)[-1]] or found
        if len(found) != 1:
            doubt = f"it may go on from {' or from '.join(one.name for one in found)}" if found else trial.doubt
            joined.append(trial._replace(doubt=doubt))
            continue
        (earlier,) = found
        keep = (earlier.numbers(OWN_STEP) < trial.numbers(OWN_STEP)[0]) | request.all_rows
        joined[[one.name for one in joined].index(earlier.name)] = earlier._replace(
            table=concatenate([earlier.table.filter(keep), trial.table]),
            superseded=earlier.superseded + trial.superseded + int((~keep).sum()),
            others=(*earlier.others, trial.run, *trial.others),
            doubt=earlier.doubt or trial.doubt,
        )
    return joined


def _goes_on_from(later: Trial, earlier: Trial) -> bool:
    """Whether ``later`` continues ``earlier``. A run that logs every 500 steps and begins at 500 is a new one."""
    steps, earlier_steps = np.unique(later.numbers(OWN_STEP)), np.unique(earlier.numbers(OWN_STEP))
    if later.is_one_of_a_file or earlier.is_one_of_a_file or _names(later).isdisjoint(_names(earlier)):
        return False
    if len(steps) == 1:
        return bool(0 < steps[0] - earlier_steps[-1] <= np.diff(earlier_steps).max(initial=0))
    stride = np.diff(steps).max()
    return bool(steps[0] > stride and (steps[0] > earlier_steps[-1] or steps[0] - earlier_steps[0] > stride))


def _with_other_stages(trials: list[Trial]) -> list[Trial]:
    """Two runs of one config in one place that share no metric, such as a training and its test, are one trial."""

    def place_of(trial: Trial) -> object:
        return job if (job := trial.run.job) and job.logs_below > 1 else trial.run.folder.parent

    joined = []
    for own in grouped(trials, place_of).values():
        are_stages = len(own) == 2 and _names(own[0]).isdisjoint(_names(own[1])) and not own[0].is_one_of_a_file
        joined += [_with_second_log(*sorted(own, key=lambda trial: -trial.table.num_rows))] if are_stages else own
    return joined


def _finished(trial: Trial, family: Sequence[Trial]) -> Trial:
    """A trial that has all of its job's logs is named by the job's folder."""
    job, table = trial.run.job, trial.table
    if job and sum(one.job is job and bool(one.family) for one in (trial.run, *trial.others)) == job.logs_below:
        trial = trial._replace(name=job.name + trial.name.removeprefix(trial.run.name), home=job)
    elif job and (config := config_at(table, 0)):
        alike = [one for one in family if one.run.job is job and config_at(one.table, 0) == config]
        if len(alike) > 1 and not trial.doubt:
            trial = trial._replace(doubt=f"no file tells it from the other logs with the config of {job.name}")
    table = table.select([name for name in table.schema.names if name != OWN_STEP])
    return trial._replace(table=table.set_column(0, TRIAL, repeated(trial.name, table.num_rows)))
