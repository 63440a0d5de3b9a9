"""One table of conditions with their right answers, for ``--where`` and for the report's search."""

import math

from support.answers import trial

_KEYS = ("lr", "actor_lr", "layers", "opt", "clip", "max", "sizes", "fast", "my note", "decay")
_CONFIGS = {
    "a": (0.1, 0.3, 1, "adam", None, 0.1, [64, 32], True, "big net", "1e-3"),
    "b": (0.15, 0.1, 12, "adamw", 0.5, 0.5, [64], False, "big", "5e-4"),
    "c": (1e-4, 0.1, 1, "sgd", None, 0.25, [32, 32], True, "a, b", "0.01"),
    "d": (0.0123456789, 0.2, 2**70 + 1, "adam", 1, "sqrt", [8], 1, "1", "2e-5"),
    "e": (math.nan, 0.2, 2**70, "Adam", 2.0, 0.5, [], False, "it's", "0.2"),
}


def make_sweep(root):
    """By its lowest loss, d leads. b has diverged, and e has failed."""
    for place, (name, values) in enumerate(_CONFIGS.items()):
        losses = [9, 8 - place % 4] + [math.nan] * (name == "b")
        more = {f"m{n}": [step + n * place for step in range(3)] for n in range(12)}
        more |= {
            "phase": ["warm", "run failed" if place < 2 else "done", None],
            "converged": [False, place % 2 == 0, None],
        }
        more |= {"only_c": [None, 0.5, None]} if name == "c" else {}
        error, tags = ValueError("lr=0.15 is too high") if name == "e" else None, ["base"] * (name == "a")
        config = dict(zip(_KEYS, values, strict=True), env="Pong", api_key="hunter2")
        trial(root / name, losses, config, error=error, tags=tags, **more)
    return root


def _table(text):
    return dict(
        tuple(map(str.strip, entry.split("->"))) for line in text.strip().splitlines() for entry in line.split(" ; ")
    )


#: The trials that each finds.
FOUND = _table("""
    lr=0.1 -> a ; layers=1 -> ac ; opt=adam -> ad ; lr=1e-4 -> c ; clip=None -> ac ; clip!=none -> bde
    lr < 0.12 -> acd ; lr>=0.15 -> b ; lr==nan -> e ; clip=2 -> e ; config/lr=0.1,0.15 -> ab ; opt=adam, sgd -> acd
    opt=adam* -> abd ; opt=[as]?? -> c ; opt!=adam,sgd -> be ; max=sqrt -> d ; max>0.2 -> bce ; sizes=[64, 32] -> a
    sizes/0=64 -> ab ; sizes/1!=32 -> bde ; sizes=[] -> e ; fast=true -> ac ; fast=1 -> d ; lr=0.0123457 -> d
    my note=big net -> a ; my note='a, b' -> c ; my note=it's -> e ; my note=1 -> d ; my note=big net,gelu -> a
    my note!=early riser -> abcde ; layers=1180591620717411303425 -> d ; layers>1180591620717411303424 -> d
    status=failed -> e ; status!=fail* -> abcd ; tag=base -> a ; tag!=base -> bcde ; trial=a,c -> ac ; loss<7 -> cd
    best<=7 -> bcd ; last=8 -> ae ; step=3 -> b ; results>2 -> b ; diverged=true -> b ; stopped_early=false -> abcde
    missing_results=0 -> abcde ; excluded=false -> abcde ; seconds<1000 -> abcde ; rank=none -> abcde
    training_iteration>=3 -> b ; m11>20 -> cde ; phase=run failed -> ab ; phase!=done -> ab ; converged=true -> ace
    only_c=0.5 -> c ; only_c=None -> abde ; env=Pong -> abcde
""")

#: A part of the message that each gets.
REFUSED = {
    "lr<0.01 or opt=adam": "'lr<0.01 or opt=adam' looks like several conditions",
    "lr<0.01 || opt=adam": "'lr<0.01 || opt=adam' looks like several conditions",
    "status=Failed": "There is no status 'Failed'. Choose from running, paused, pending, finished, failed",
    "r=0.3": "No trial has the config key or metric 'r'.",
    "actor=0.3": "No trial has the config key or metric 'actor'. Did you mean 'actor_lr'",
    "lr=>1": "Cannot read the condition 'lr=>1': write KEY=VALUE, or use != < <= > or >=.",
    "=1": "Cannot read the condition '=1'",
    "lr<small": "In 'lr<small', < needs a numeric key on its left and a number on its right.",
    "status>1": "In 'status>1', > needs a numeric key",
    "api_key=hunter2": "'api_key' is masked as a credential, so it can be compared only with --no-mask-secrets.",
    "lr=0.01235": "No trial has lr=0.01235: the filter left none of 5 trials.",
    "opt=adam pong": "No trial has opt=adam pong: the filter left none of 5 trials.",
}

#: The warning that each gets, beside its trials.
WARNED = {
    "my note=big net,gelu": "In my note=big net,gelu, 'gelu' matches no trial.",
    "max>0.2": "max>0.2 leaves out trials whose value is text, such as 'sqrt'.",
}
