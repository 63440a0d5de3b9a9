"""What a sweep was for and where it came from: the sweeps in a folder, all of one trial, and how two differ."""

from __future__ import annotations

import shlex
import zlib
from collections import defaultdict
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from tune_loggers.analysis.lineage import find_trial
from tune_loggers.analysis.names import is_bookkeeping, listed, prominence, short_names, status_counts
from tune_loggers.analysis.scores import Criterion, Direction, TrialScore
from tune_loggers.analysis.seeds import identity, varying_keys
from tune_loggers.analysis.sweep import Sweep
from tune_loggers.analysis.trials import TrialReader
from tune_loggers.core.columns import STEP, everything, has_column, numeric_metrics, table_of, to_dataframe, values_of
from tune_loggers.core.problems import log
from tune_loggers.formats.record import ENDED, FAILED, RESTARTED, RUNNING
from tune_loggers.reading.checkpoints import Candidates, existing, saved_checkpoints
from tune_loggers.reading.description import ORIGIN_FIELDS, diff_in, goal_in, origins_in, search_space_in
from tune_loggers.reading.experiment import last_failure
from tune_loggers.reading.search import Paths, find_runs
from tune_loggers.reading.statuses import TrialInfo, nested
from tune_loggers.reading.trial import Trial

if TYPE_CHECKING:
    import pandas as pd

_SWEEP_COLUMNS = ["sweep", "started", "updated", "trials", "running", "failed", "metric", "mode", "best", "commit"]
_SECTIONS = ("config", "search_space", "metric", "mode", "origin", "result")
_MAX_METRICS_COMPARED = 5


def list_sweeps(path: Paths, *, filesystem: Any = None, progress: bool = False) -> pd.DataFrame:
    """One row for each directory of trials, the newest first.

    The columns are ``sweep``; ``started`` and ``updated``, in UTC; the counts of ``trials``, ``running`` and
    ``failed``; the recorded ``metric`` and ``mode``; the ``best`` value of any trial that has not failed; and the
    latest ``commit``.

    Args:
        path: A folder of sweeps, local or a URI, or a list of those.
        filesystem: The ``pyarrow.fs`` or fsspec file system that ``path`` is on.
        progress: Show a progress bar, if standard error is a terminal.
    """
    import pandas as pd

    metrics: set[str] = set()
    scores: dict[str, list[tuple[TrialInfo, Criterion | None, TrialScore | None]]] = defaultdict(list)
    with TrialReader(path, columns=metrics.__contains__, filesystem=filesystem, progress=progress) as reader:
        goals = reader.recorded_goals()
        metrics.update(goal.metrics[0] for goal in goals.values())
        for info, trial, _ in reader:
            goal = goals.get(info.name)
            criterion = Criterion(goal.metrics[0], goal.modes[:1]) if goal else None
            scores[info.sweep].append((info, criterion, criterion.score(info, trial) if criterion else None))
    rows = []
    for name, own in scores.items():
        trials = [info for info, _, _ in own if not info.part]
        criteria = {(criterion.metric, criterion.mode) for _, criterion, _ in own if criterion}
        metric, mode = criteria.pop() if len(criteria) == 1 else (None, None)
        bests = [score.best for info, _, score in own if mode and score and score.best is not None and info.is_sound]
        starts = [time for info in trials if (time := info.started or info.updated)]
        ends = [time for info in trials if (time := info.updated or info.started)]
        origins = [
            origin for info in sorted(trials, key=lambda t: t.updated or 0) for origin in origins_in(info.record)
        ]
        row = [name, min(starts, default=None), max(ends, default=None), len(trials)]
        row += [sum(info.status == status for info in trials) for status in (RUNNING, FAILED)]
        row += [metric, mode, (min if mode == "min" else max)(bests, default=None)]
        rows.append([*row, origins[-1].get("commit") if origins else None])
    frame: pd.DataFrame = to_dataframe(table_of(zip(_SWEEP_COLUMNS, row, strict=True) for row in rows))
    for column in ("started", "updated"):
        frame[column] = pd.to_datetime(frame[column].astype(float), unit="s", utc=True)
    return frame.sort_values("started", ascending=False, ignore_index=True)


def describe_trial(
    path: Paths,
    trial: str | None = None,
    *,
    metric: str | None = None,
    mode: Direction | None = None,
    filesystem: Any = None,
) -> dict[str, Any]:
    """All that the files know of one trial, as plain data. What they do not know is None.

    The keys are ``trial``, ``status``, ``error`` (whole), ``results``, ``step``, ``config``, ``metric``, ``mode``,
    ``best``, ``search_space``, ``restarts``, ``checkpoints`` (those that exist), ``origin`` and ``earlier_origins``
    (where it was restored with other code). An origin has ``command``, ``directory``, ``commit``, ``branch``,
    ``diff``, ``python``, ``packages`` and ``host``.

    Args:
        path: A trial or a sweep, local or a URI.
        trial: The trial's name, its id, or a part of its name that no other has. By default, the winner.
        metric: The metric that decides the winner, instead of the recorded one.
        mode: ``"min"`` or ``"max"``, whichever is better.
        filesystem: The ``pyarrow.fs`` or fsspec file system that ``path`` is on.
    """
    return description_of(*chosen_trial(path, trial, metric, mode, filesystem))


def chosen_trial(
    path: Paths,
    trial: str | None,
    metric: str | None,
    mode: Direction | None,
    filesystem: Any = None,
    any_will_do: bool = False,
) -> tuple[TrialInfo, TrialReader]:
    """With ``any_will_do``, trials that all ran the same code need no winner."""
    with TrialReader(path, metric, mode, goal="optional", filesystem=filesystem) as reader:
        reader.read()
        if trial is not None:
            return find_trial(str(trial), reader.trials, needs_results=False), reader
        chosen = _only_or_best(reader)
        if chosen is None and any_will_do and len({_code_of(trial) for trial in reader.trials} - {None}) == 1:
            chosen = next(filter(_code_of, reader.trials))
        if chosen is None:
            names = listed(list(short_names(reader.trials).values()))
            raise ValueError(f"There is no winner to show. Name one of {names}, or give --metric and --mode.")
    return chosen, reader


def _latest_origin(info: TrialInfo) -> dict[str, Any]:
    return next(reversed(origins_in(info.record)), {})


def _code_of(info: TrialInfo) -> tuple[Any, Any] | None:
    return (origin.get("commit"), origin.get("diff_id")) if (origin := _latest_origin(info)) else None


def latest_diff(info: TrialInfo) -> bytes:
    if (diff := _diff_of(info, _latest_origin(info))) is None:
        raise ValueError(f"No diff is known of {info.name}.")
    return diff


def commands_to_repeat(info: TrialInfo) -> list[str]:
    """For a shell. They run the whole script again, and a masked secret must be put back."""
    origin = _latest_origin(info)
    if not origin.get("command"):
        return []
    git = shlex.join(["git", "-C", str(origin.get("repository"))])
    lines = [f"{git} checkout {shlex.quote(origin['commit'])}"] if origin.get("commit") else []
    if "diff_id" in origin:
        lines.append(f"{shlex.join(['tune-loggers', 'show', str(info.folder), '--diff'])} | {git} apply")
    lines += [shlex.join(["cd", origin["directory"]])] if origin.get("directory") else []
    return [*lines, shlex.join(origin["command"])]


def _only_or_best(reader: TrialReader) -> TrialInfo | None:
    if len(whole := [trial for trial in reader.trials if not trial.part]) == 1:
        return whole[0]
    if not (reader.criterion and reader.criterion.mode and any(trial.results for trial in reader.trials)):
        return None
    sweep = Sweep(reader)
    log.info("%s", sweep.verdict.text)
    return sweep.board.winner.members[0].trial if sweep.board.winner else None


def description_of(info: TrialInfo, reader: TrialReader) -> dict[str, Any]:
    criterion, record = reader.criterion, info.record
    score = next((score for score in reader.scores if score.trial is info), None)
    *earlier, origin = _distinct([_whole_origin(info, own) for own in origins_in(record)]) or [_whole_origin(info, {})]
    restarts = ("cause", "time", STEP, "checkpoint", "donor", "error")
    return {
        "trial": info.name,
        "status": info.status,
        "error": _whole_error(info),
        "results": info.results,
        STEP: info.step,
        # Under PBT it changes, and the one to know is where the trial did best.
        "config": info.nested_config if info.config == info.first_config else nested((score or info).config),
        "metric": criterion and criterion.metric,
        "mode": criterion and criterion.mode,
        "best": score and score.best,
        "search_space": search_space_in(record),
        "restarts": [{name: entry.get(name) for name in restarts} for entry in record.of_kind(RESTARTED)],
        "checkpoints": _checkpoints(info, reader),
        "origin": origin,
        "earlier_origins": earlier,
    }


def _distinct(origins: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [origin for origin, later in zip(origins, [*origins[1:], None], strict=False) if origin != later]


def _whole_origin(info: TrialInfo, recorded: dict[str, Any]) -> dict[str, Any]:
    diff = _diff_of(info, recorded)
    text = None if diff is None else diff.decode(errors="replace")
    return {name: recorded.get(name) for name in ORIGIN_FIELDS} | {"diff": text}


def _diff_of(info: TrialInfo, origin: dict[str, Any]) -> bytes | None:
    """A sweep holds each diff once, in the record of one of its trials."""
    if "diff_id" not in origin:
        return b"" if origin.get("diff") == "" else None
    if (diff := diff_in(info.record, origin["diff_id"])) is None:
        holder = info.folder.parent / str(origin.get("diff_in")).rpartition("/")[2]
        with suppress(OSError):
            diff = diff_in(find_runs(holder.path, holder.filesystem)[0].record, origin["diff_id"])
        if diff is None:
            log.warning("The code had changes, but their diff is stored with %s, which is missing.", holder)
    return diff


def _whole_error(info: TrialInfo) -> str | None:
    if info.error is None or info.results is None:
        return info.error
    return str(last_failure(info.folder) or info.record.last(ENDED).get("traceback") or info.error).strip()


def _whole_trial(info: TrialInfo, reader: TrialReader) -> Trial | None:
    """With all its columns."""
    if not info.results:
        return None
    path = info.folder.path if len(reader.trials) > 1 else reader.paths
    filesystem = info.folder.filesystem if len(reader.trials) > 1 else reader.filesystem
    trials = (found.trial for found in TrialReader(path, columns=everything, filesystem=filesystem))
    return next(filter(None, trials), None)


def _checkpoints(info: TrialInfo, reader: TrialReader) -> list[dict[str, Any]]:
    trial, metric = _whole_trial(info, reader), next(iter(reader.metrics), "")
    values = values_of(trial.table[metric]) if trial and has_column(trial.table, metric) else None
    saved = [one._replace(value=values and values[row]) for row, one in (saved_checkpoints(trial) if trial else ())]
    # Without a record, the files may not say which row a checkpoint is of.
    wanted = [Candidates([one]) for one in saved] or [Candidates(newest_in=info.folder)]
    return [{"path": str(folder), STEP: step, "value": value} for folder, step, value in filter(None, existing(wanted))]


def compare_trials(
    a: Paths, b: Paths, *, metric: str | None = None, mode: Direction | None = None, filesystem: Any = None
) -> pd.DataFrame:
    """One row for each difference between two trials or sweeps: its ``key``, and the values ``a`` and ``b``.

    A key is such as ``config/lr``, ``search_space/lr``, ``origin/commit``, ``origin/packages/torch`` or
    ``result/best``. A sweep's config and result are its winner's. Without a goal, it has the values of all its
    trials, and ``attrs["caveats"]`` says that its result was not compared.

    Args:
        a: A trial or a sweep, local or a URI.
        b: Another.
        metric: The metric that decides a sweep's winner, instead of the recorded one.
        mode: ``"min"`` or ``"max"``, whichever is better.
        filesystem: The ``pyarrow.fs`` or fsspec file system that both are on.
    """
    import pandas as pd

    first, second = (_facts(path, metric, mode, filesystem) for path in (a, b))
    keys = sorted({**first, **second}, key=lambda key: _SECTIONS.index(key.partition("/")[0]))
    rows = [(key, first.get(key), second.get(key)) for key in keys]
    differences = [row for row in rows if identity(row[1]) != identity(row[2])]
    frame = pd.DataFrame(differences, columns=["key", "a", "b"], dtype=object)
    is_compared = "result/status" in first and "result/status" in second
    frame.attrs["caveats"] = (
        [] if is_compared else ["A sweep has no winner, so its result was not compared; give --metric and --mode."]
    )
    return frame


def _facts(path: Paths, metric: str | None, mode: Direction | None, filesystem: Any) -> dict[str, Any]:
    with TrialReader(path, metric, mode, goal="optional", filesystem=filesystem) as reader:
        reader.read()
        chosen = _only_or_best(reader)
    info = chosen or max(reader.trials, key=lambda trial: trial.updated or 0)
    facts = dict(info.config)
    configs = [trial.config for trial in reader.trials if not chosen]
    for key in varying_keys(configs):
        facts[key] = sorted(
            {config.get(key) for config in configs}, key=lambda value: (str(type(value)), value is None or value)
        )
    facts |= {f"search_space/{key}": domain for key, domain in (search_space_in(info.record) or {}).items()}
    if goal := goal_in(info.record):
        facts |= {"metric": goal.metrics[0], "mode": next(iter(goal.modes), None)}
    origin = _whole_origin(info, _latest_origin(info))
    if diff := origin["diff"]:  # The text itself would fill the table.
        origin["diff"] = f"{len(diff.splitlines()):,} lines, checksum {zlib.crc32(diff.encode()):08x}"
    facts |= {f"origin/packages/{name}": version for name, version in (origin.pop("packages") or {}).items()}
    facts |= {f"origin/{name}": value for name, value in origin.items()}
    facts["result/trials"] = status_counts(trial for trial in reader.trials if not trial.part)
    return facts | (_results(chosen, reader) if chosen else {})


def _results(info: TrialInfo, reader: TrialReader) -> dict[str, Any]:
    results = {"status": info.status, "error": info.error, STEP: info.step}
    results["best"] = next((score.best for score in reader.scores if score.trial is info), None)
    if trial := _whole_trial(info, reader):
        names = sorted((name for name in numeric_metrics(trial.table) if not is_bookkeeping(name)), key=prominence)
        for name in [name for name in reader.metrics if name in names] or names[:_MAX_METRICS_COMPARED]:
            results[f"last/{name}"] = next(iter(values_of(trial.table[name].drop_null()[-1:])), None)
    return {f"result/{name}": value for name, value in results.items()}
