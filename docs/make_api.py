"""Write ``api.md`` from the docstrings. A test fails while the two differ.

Usage: python docs/make_api.py
"""

import inspect
import re
from pathlib import Path

import tune_loggers

SECTIONS = {
    "Logging": "logger_callbacks tf2_logger_creator_factory Trainable attach TrainLoggerCallback "
    "CSVLoggerCallback JsonLoggerCallback TF2LoggerCallback",
    "Questions and outputs": "Sweep ConfirmSearch read_results read_trials list_metrics summarize_results "
    "parameter_importance read_lineage list_sweeps describe_trial compare_trials"
    " add_note suggest_space tabulate_results "
    "report_results export_results plot_results TensorBoardServer",
    "Loggers": "Logger Row Run UnifiedLogger CSVLogger JsonLogger TF2Logger LOGGERS to_tf_values",
    "Writers": "SummaryWriter DistributedWriter TensorWriter TensorReader Mode",
}
# These are handed to a logger, and are never constructed by users. Only these methods are public.
GIVEN = {"Row": ["get", "items"], "Run": ["options_for", "warn"]}

INTRODUCTION = """# API reference

Import every name from `tune_loggers`; its submodules are not public. `help()` describes every argument and method.
For loggers and callbacks, `**options` are the [logging options](logging.md#options). For the functions that ask a
question, they are the arguments of `Sweep` and of its method.
"""

_FIELDS = re.compile(r"^(Args|Attributes):\n((?: {4}.*\n?)+)", re.MULTILINE)


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [parameter for parameter in found if parameter.name not in ("self", "cls", "_ray_trace_ctx")]


def fields(docstring):
    """The names and descriptions under ``Args:`` or ``Attributes:``."""
    lines = "".join(block for _, block in _FIELDS.findall(docstring))
    return dict(re.findall(r"^ {4}([*\w]+): (.*)", re.sub(r"\n {8,}", " ", lines), re.MULTILINE))


def methods(name):
    """The public methods that a class defines itself, and describes."""
    cls = getattr(tune_loggers, name)
    if not inspect.isclass(cls) or name.endswith("Callback"):  # Only Ray calls those.
        return {}
    own = {key: getattr(cls, key) for key in GIVEN.get(name, vars(cls)) if not key.startswith("_")}
    return {
        key: value for key, value in own.items() if (callable(value) or isinstance(value, property)) and value.__doc__
    }


def call(name, function):
    bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters(function)]
    return name + re.sub(r"<Mode\.(\w+): .*?>", r"Mode.\1", str(inspect.Signature(bare))).replace(
        repr(tune_loggers.LOGGERS), "LOGGERS"
    )


def prose(docstring):
    """Without the arguments and the examples."""
    text = _FIELDS.sub("", inspect.cleandoc(docstring).partition(">>>")[0] + "\n").replace("``", "`")
    return re.sub(r"^(Returns|Raises):\n {4}", r"\1: ", text, flags=re.MULTILINE).strip()


def described(value):
    """Its prose, and a list of its arguments."""
    arguments = fields(inspect.cleandoc(value.__doc__) + "\n").items()
    listed = "\n".join(f"- `{name}`: {text.replace('``', '`')}" for name, text in arguments)
    return "\n\n".join(filter(None, [prose(value.__doc__), listed]))


def entry(name):
    value = getattr(tune_loggers, name)
    if name == "LOGGERS":
        return "### LOGGERS\n\nA creator's default formats: `(CSVLogger, TF2Logger)`."
    signature = "" if name in (*GIVEN, "Mode") else f"`{call(name, value)}`"
    if name == "Sweep":  # Its options and its answers are described nowhere else.
        parts = [f"### Sweep\n\n{signature}", described(value)]
        for key, method in methods(name).items():
            parts += [f"#### `{call(key, method) if callable(method) else key}`", described(method)]
        return "\n\n".join(parts)
    # Only this page describes the tables that questions return. The other pages explain the rest.
    text = prose(value.__doc__)
    text = text if name in SECTIONS["Questions and outputs"].split() else text.partition("\n\n")[0]
    return "\n\n".join(filter(None, [f"### {name}", signature, text, ", ".join(f"`.{own}`" for own in members(name))]))


def members(name):
    if name == "Mode":
        return [mode.name for mode in tune_loggers.Mode]
    if name == "SummaryWriter":  # Its methods are torch's and tensorboardX's.
        return []
    attributes = fields(inspect.cleandoc(getattr(tune_loggers, name).__doc__)) if name in GIVEN else {}
    return [*attributes, *(call(key, method) if callable(method) else key for key, method in methods(name).items())]


def page():
    sections = (f"## {title}\n\n" + "\n\n".join(map(entry, names.split())) for title, names in SECTIONS.items())
    return INTRODUCTION + "\n" + "\n\n".join(sections) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(page())
