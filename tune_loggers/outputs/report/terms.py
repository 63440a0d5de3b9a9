"""What the report's statistical terms mean. Each section explains those that it uses."""

from __future__ import annotations

import re

# A pattern that shows the term in a text, the term, and its meaning.
_TERMS = [
    (r"\bseeds?\b|\brepeats\b", "seed", "One run of a config, with its own random numbers. Seeds differ only by luck."),
    (
        r"clearly (ahead|behind|better|worse)",
        "clearly",
        "If the configs were equally good, so large a difference would come up in at most 5% of sweeps.",
    ),
    (
        r"cannot be told|contender",
        "cannot be told from",
        "The difference is small enough to be luck. More seeds may decide it. Such configs are the contenders.",
    ),
    (r"\bp [=<]", "p", "How often equal configs would differ by this much. The smaller it is, the surer the lead."),
    (
        r"t-test",
        "t-test",
        "It weighs the difference of two means against how much the seeds vary. Paired: seed by seed.",
    ),
    (r"interval|95%", "95% interval", "A range around the seeds' mean that holds the true mean in 95% of sweeps."),
    (r"±|deviation", "±, standard deviation", "How far a single seed typically is from the mean."),
    (
        r"\bpeak\b|best stretch",
        "peak, best stretch",
        "The mean of the best part of a curve. A noisier curve gets a longer part, so one lucky value cannot win.",
    ),
    (r"\bbest_step\b", "best, best_step, last", "A curve's best single value, the step of that, and its last value."),
    (r"rank mean|ranked within", "rank", "A config's place within each task, from 0 (worst) to 1 (best), averaged."),
    (r"untested|flatter", "untested", "It has too few seeds to tell skill from luck, so its value is likely too good."),
    (r"diverged", "diverged", "The metric became NaN or infinite, or exploded."),
    (r"stopped.early", "stopped early", "A scheduler or a stopper ended the trial before the others' length."),
    (r"(?i)pareto", "Pareto front", "Those that no other matches in every metric and beats in one."),
    (r"random forest", "random forest", "A model that learns to predict a trial's rank from its parameters."),
    (
        r"permutation test",
        "permutation test, evident",
        "The results are shuffled many times. An effect is evident if shuffled results rarely show one as large.",
    ),
    (
        r"fresh seed",
        "fresh seeds",
        "Seeds that played no part in choosing the config, so luck has not raised its value.",
    ),
    (
        r"Smoothing",
        "smoothing",
        "A moving average, as in TensorBoard. The higher its weight, the further it looks back.",
    ),
]


def terms_in(text: str) -> dict[str, str]:
    """
    >>> list(terms_in("lr=1 is clearly ahead (p = 0.01)"))
    ['clearly', 'p']
    """
    return {term: meaning for pattern, term, meaning in _TERMS if re.search(pattern, text)}
