"""All that is known of one trial, and what differs between two trials or sweeps."""

from __future__ import annotations

import os
import posixpath
import shlex
import zlib
from contextlib import suppress
from copy import deepcopy
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np

from tune_loggers.analysis.names import is_bookkeeping, prominence, short_names, status_counts
from tune_loggers.analysis.ranking import Ranking, second_against_first
from tune_loggers.analysis.scores import TrialScore
from tune_loggers.analysis.seeds import distinct_values, identity, varying_keys
from tune_loggers.analysis.trials import TrialReader
from tune_loggers.core.columns import STEP, everything, has_column, last_values, numeric_metrics, values_of
from tune_loggers.core.origin import HOST
from tune_loggers.core.problems import log
from tune_loggers.core.secrets import MASK
from tune_loggers.core.text import listed
from tune_loggers.formats.record import (
    ENDED,
    FAILED,
    HOLDS_A_CREDENTIAL,
    RESTARTED,
    error_in_traceback,
    without_colours,
)
from tune_loggers.outputs.terminal import sparkline
from tune_loggers.reading.checkpoints import CheckpointChoice, existing, saved_checkpoints
from tune_loggers.reading.experiment import last_failure
from tune_loggers.reading.statuses import NEAR_ITS_LIMIT, TrialInfo, diff_of
from tune_loggers.reading.stored_path import StoredPath
from tune_loggers.reading.trial import Trial

if TYPE_CHECKING:
    import pandas as pd

_SECTIONS = ("config", "search_space", "metric", "mode", "origin", "result")
_ORIGIN_FIELDS = (
    *("command", "directory", "commit", "no_commit", "branch", "diff", "no_diff", "left_out"),
    *("python", "packages", "host"),
)
_MAX_METRICS_COMPARED = 5
_OUTPUT_LINES, _OUTPUT_BYTES = 20, 2**16


def trial_to_show(ranking: Ranking, wanted: str | None, any_will_do: bool = False) -> TrialInfo:
    """The ``wanted`` trial, or else the winner. Failing that, ``any_will_do`` takes any, if all ran the same code."""
    reader = ranking.reader
    if wanted is not None:
        return reader.find(str(wanted))
    chosen = _only_or_best(ranking)
    if chosen is None and any_will_do and len({_code_version(trial) for trial in reader.trials} - {None}) == 1:
        chosen = next(filter(_code_version, reader.trials))
    if chosen is None:
        names = listed(list(short_names(reader.trials).values()))
        raise ValueError(f"There is no winner to show. Name one of {names}, or give --metric and --mode.")
    return chosen


def _code_version(info: TrialInfo) -> tuple[Any, Any] | None:
    return (origin.get("commit"), origin.get("diff_id")) if (origin := info.record.origin) else None


def latest_diff(info: TrialInfo) -> bytes:
    origin = info.record.origin
    diff, left_out = _masked_diff(info, origin)
    if diff is None:
        reason = origin.get("no_diff") or origin.get("no_commit")
        raise ValueError(f"No diff is known of {info.name}{f': {reason}' if reason else ''}.")
    for name, reason in left_out.items():
        log.warning("The diff lacks %s, because %s.", name, reason)
    return diff


def how_to_repeat(info: TrialInfo) -> tuple[list[str], list[str]]:
    """Lines for a shell that run the whole script again on the code that it had, and what those cannot restore."""
    origin = _whole_origin(info, recorded := info.record.origin)
    if not (origin["command"] and origin["directory"]):
        return [], []
    python, *arguments = origin["command"]
    python = posixpath.join(origin["directory"], python) if "/" in python else python
    top = (commit := origin["commit"]) and recorded.get("repository")

    def in_work_tree(path: str) -> str:
        if not (top and f"{posixpath.normpath(path)}/".startswith(f"{top}/")):
            return _shell_quoted(path)
        return '"$work"' + _shell_quoted("/" + posixpath.relpath(path, top)).removesuffix("/.")

    directory, words = in_work_tree(origin["directory"]), list(map(_shell_quoted, arguments))
    if (script := recorded.get("script")) and script["argument"] in arguments:
        words[arguments.index(script["argument"])] = in_work_tree(script["path"])
    if torchrun := recorded.get("torchrun"):  # That starts each process as `python -u`, and takes `-m` itself.
        launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={torchrun['processes']}"]
        words = launcher + words[words[0] == "-u" :]
    # A package that is installed as editable would otherwise still be imported from the user's own work tree.
    imports = ":".join(map(in_work_tree, recorded.get("import_paths", ())))
    environment = [f'PYTHONPATH={imports}${{PYTHONPATH:+":$PYTHONPATH"}}'] if imports else []
    steps = []
    if top:
        steps += [
            "work=$(mktemp -d)",
            f'git -C {_shell_quoted(top)} worktree add --detach "$work" {_shell_quoted(commit)}',
        ]
    if top and origin["diff"]:
        steps.append(f'tune-loggers show {_shell_quoted(str(info.folder))} --diff | git -C "$work" apply')
    if directory.startswith('"$work"/'):
        steps.append(f"mkdir -p {directory}")
    steps += [f"cd {directory}", " ".join([*environment, _shell_quoted(python), *words])]
    return [*(f"{step} &&" for step in steps[:-1]), steps[-1]], _not_restored(origin, recorded)


def _not_restored(origin: dict[str, Any], recorded: dict[str, Any]) -> list[str]:
    lacks = [f"{name}, because {reason}" for name, reason in (origin["left_out"] or {}).items()]
    if not origin["commit"]:
        lacks.append("the code, since no commit is known: it runs as it is now")
    elif origin["diff"] is None:
        lacks.append("the changes since the commit, since their diff is not known")
    if recorded.get("has_submodules"):
        lacks.append("the submodules: run 'git submodule update --init' in the new work tree")
    if MASK in str(origin["command"]):
        lacks.append(f"the credentials, which are {MASK} in the command")
    if (nodes := (recorded.get("torchrun") or {}).get("nodes", 1)) > 1:
        lacks.append(f"the other machines: torchrun had {nodes}")
    return [*lacks, "installed packages, environment variables, and data that git does not track"]


def _shell_quoted(word: str) -> str:
    """Quote a word for a shell, on one line. A control character, such as a line break, becomes ``$'\\x0a'``."""
    if word.isprintable():
        return shlex.quote(word)
    spelled = (c if c.isprintable() and c not in "'\\" else "".join(f"\\x{b:02x}" for b in c.encode()) for c in word)
    return f"$'{''.join(spelled)}'"


def _only_or_best(ranking: Ranking) -> TrialInfo | None:
    (reader := ranking.reader).read()
    if len(whole := [trial for trial in reader.trials if not trial.part]) == 1:
        return whole[0]
    if not (reader.criterion and reader.criterion.mode and any(trial.results for trial in reader.trials)):
        return None
    log.info("%s", ranking.verdict.text)
    return ranking.board.winner.members[0].trial if ranking.board.winner else None


def description_of(info: TrialInfo, reader: TrialReader) -> dict[str, Any]:
    criterion, record = reader.criterion, info.record
    score = reader.scores.get(info)
    *earlier, origin = (origin for origin, _ in groupby(_whole_origin(info, own) for own in record.origins or [{}]))
    restarts = ("cause", "time", STEP, "checkpoint", "donor", "error")
    return {
        "trial": info.name,
        "status": info.status,
        "error": whole_error(info),
        "output": _end_of_output(info) if info.status == FAILED else None,
        "results": info.results,
        STEP: info.step,
        "config": deepcopy((score or TrialScore(info, {}, info.config)).nested_config),
        "metric": criterion and criterion.metric,
        "mode": criterion and criterion.mode,
        "best": score and score.best,
        "search_space": record.search_space or None,
        "restarts": [{name: entry.get(name) for name in restarts} for entry in record.of_kind(RESTARTED)],
        "checkpoints": _checkpoints(info, reader),
        "seconds": info.seconds,
        "system": info.samples,
        "notes": [note.text for note in info.notes if note.text],
        "tags": list(info.tags),
        "excluded": info.excluded,
        "origin": origin,
        "earlier_origins": earlier,
    }


def _whole_origin(info: TrialInfo, recorded: dict[str, Any]) -> dict[str, Any]:
    diff, left_out = _masked_diff(info, recorded)
    text = None if diff is None else diff.decode(errors="replace")
    return {name: recorded.get(name) for name in _ORIGIN_FIELDS} | {"diff": text, "left_out": left_out or None}


def origin_facts(origin: dict[str, Any], diff: str | None) -> dict[str, str]:
    """An origin's fields as text, by title. ``diff`` is shown in place of the diff, and the packages are left out."""
    left_out = "; ".join(f"{name} ({why})" for name, why in (origin.get("left_out") or {}).items())
    shown = origin | {"command": shlex.join(origin.get("command") or ()), "diff": diff, "left_out": left_out}
    shown["packages"] = None
    return {name.replace("_", " "): str(shown[name]) for name in _ORIGIN_FIELDS if shown.get(name)}


def _masked_diff(info: TrialInfo, origin: dict[str, Any]) -> tuple[bytes | None, dict[str, str]]:
    """An origin's diff if it is known, and why it lacks any changed files."""
    left_out = dict(origin.get("left_out") or {})
    if (diff := diff_of(origin, info.record, info.folder)) is None:
        if holder := origin.get("diff_in"):
            log.warning("The code had changes, but their diff is stored with %s, which is missing.", holder)
        return None, left_out
    if diff.startswith(b"This diff was cut"):  # Records without `left_out` say so in the diff's first line.
        left_out["some files"] = "the diff is limited to 1 MB"
    diff, with_credentials = info.secrets.masked_diff(diff)
    return diff, left_out | dict.fromkeys(with_credentials, HOLDS_A_CREDENTIAL)


def whole_error(info: TrialInfo) -> str | None:
    if info.error is None or info.results is None:
        return info.error
    text = last_failure(info.folder) or info.record.last(ENDED).get("traceback") or info.error
    memory = info.error.partition(";")[0] + "\n" if info.error.startswith(NEAR_ITS_LIMIT) and text != info.error else ""
    text, recorded = info.secrets.masked_text(str(text).strip()), info.record.last(ENDED).get("error") or {}
    message = error_in_traceback(text)["message"]
    if MASK in str(recorded.get("message")) and MASK not in message:  # The writer knew a credential that no file shows.
        text = text[: text.rfind(message)] + str(recorded["message"])
    return memory + text


def _end_of_output(info: TrialInfo) -> str | None:
    """The last lines that a trial printed. Tune's ``log_to_file`` leaves those on its node, unless it syncs them."""
    parts = []
    recorded = info.record.described("output_files")
    for path in (recorded and recorded[-1]["output_files"]) or ("stdout", "stderr"):
        name = posixpath.basename(path)
        is_here = info.record.origin.get("host", HOST) == HOST and posixpath.isabs(path)
        for folder in (info.folder, StoredPath(posixpath.dirname(path))) if is_here else (info.folder,):
            with suppress(OSError), folder.open(name) as stream:
                stream.seek(max(stream.seek(0, os.SEEK_END) - _OUTPUT_BYTES, 0))
                text = stream.read().decode(errors="replace").rstrip()
                # A progress bar redraws its line after a carriage return.
                lines = [line.rpartition("\r")[2] for line in text.split("\n")]
                parts += [f"{name}:", *lines[-_OUTPUT_LINES:]] if any(lines) else []
                break
        else:
            if name != path:
                parts.append(f"{name} is not stored with the trial; it was written to {path} on its node.")
    return info.secrets.masked_text(without_colours("\n".join(parts))) or None


def _whole_trial(info: TrialInfo, reader: TrialReader) -> Trial | None:
    """Read the trial again, with all its columns."""
    return next((trial for _, trial in reader.only([info]).tables(everything)), None)


def _checkpoints(info: TrialInfo, reader: TrialReader) -> list[dict[str, Any]]:
    trial, metric = _whole_trial(info, reader), next(iter(reader.metrics), "")
    values = values_of(trial.table[metric]) if trial and has_column(trial.table, metric) else None
    saved = [one._replace(value=values and values[row]) for row, one in (saved_checkpoints(trial) if trial else ())]
    # Without a record, the files may not say which row a checkpoint is of.
    wanted = [CheckpointChoice([one]) for one in saved] or [CheckpointChoice(newest_in=info.folder)]
    return [{"path": str(folder), STEP: step, "value": value} for folder, step, value in filter(None, existing(wanted))]


def differences_frame(a: Ranking, b: Ranking) -> pd.DataFrame:
    import pandas as pd

    first, second = _facts(a), _facts(b)
    keys = sorted({**first, **second}, key=lambda key: _SECTIONS.index(key.partition("/")[0]))
    rows = [(key, first.get(key), second.get(key)) for key in keys]
    differences = [row for row in rows if identity(row[1]) != identity(row[2])]
    frame = pd.DataFrame(differences, columns=["key", "a", "b"], dtype=object)
    is_compared = "result/status" in first and "result/status" in second
    no_winner = "A sweep has no winner, so its result was not compared; give --metric and --mode."
    has_values = all(own.get("result/best") is not None for own in (first, second))
    has_winners = has_values and a.board.winner and b.board.winner
    verdict, is_clear = second_against_first(a, b) if has_winners else (None, False)
    caveats = [] if is_compared else [no_winner]
    for side, ranking in (("first", a), ("second", b)) if has_winners else ():
        caveats += [f"In the {side}: {caveat.text}" for caveat in ranking.caveats_of_the_trials]
    frame.attrs.update(verdict=verdict, clear=is_clear, caveats=caveats)
    return frame


def _facts(ranking: Ranking) -> dict[str, Any]:
    """What ``diff`` compares, by keys such as ``config/lr``."""
    reader, chosen = ranking.reader, _only_or_best(ranking)
    info = chosen or max(reader.trials, key=lambda trial: trial.updated or 0)
    facts = dict(info.config)
    configs = [trial.config for trial in reader.trials if not chosen]
    for key in varying_keys(configs):
        facts[key] = [own[key] for own in distinct_values(configs, [key]).values()]
    facts |= {f"search_space/{key}": domain for key, domain in info.record.search_space.items()}
    if goal := info.record.goal:
        facts |= {"metric": goal.metrics[0], "mode": next(iter(goal.modes), None)}
    origin = _whole_origin(info, info.record.origin)
    if diff := origin["diff"]:  # The text itself would fill the table.
        origin["diff"] = f"{len(diff.splitlines()):,} lines, checksum {zlib.crc32(diff.encode()):08x}"
    facts |= {f"origin/packages/{name}": version for name, version in (origin.pop("packages") or {}).items()}
    facts |= {f"origin/{name}": value for name, value in origin.items()}
    facts["result/trials"] = status_counts(trial for trial in reader.trials if not trial.part)
    return facts | (_results(chosen, reader) if chosen else {})


def _results(info: TrialInfo, reader: TrialReader) -> dict[str, Any]:
    results = {"status": info.status, "error": info.error, STEP: info.step}
    results["seconds"], samples = info.seconds and round(info.seconds), info.samples
    for field in ("memory_bytes", "gpu_memory_bytes"):
        if values := [sample[field] for sample in samples if field in sample]:
            results[f"peak_{field}"] = max(values)
            results[field.replace("bytes", "curve")] = sparkline(np.array(values, float), from_zero=True)
    results["best"] = reader.scores[info].best if reader.criterion else None
    if trial := _whole_trial(info, reader):
        names = sorted((name for name in numeric_metrics(trial.table) if not is_bookkeeping(name)), key=prominence)
        shown = [name for name in reader.metrics if name in names] or names[:_MAX_METRICS_COMPARED]
        results |= {f"last/{name}": value for name, value in last_values(trial.table, shown).items()}
    return {f"result/{name}": value for name, value in results.items()}
