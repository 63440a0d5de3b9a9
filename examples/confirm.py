"""Search, confirm the winner on fresh seeds, and report the test score. It needs scikit-learn, for its digits."""

import sys
import time
from pathlib import Path

from ray import tune
from sklearn.datasets import load_digits
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

from tune_loggers import ConfirmSearch, Sweep, logger_callbacks


def train(config):
    images, digits = load_digits(return_X_y=True)
    x, rest_x, y, rest_y = train_test_split(images / 16, digits, test_size=0.4, random_state=0)
    val_x, test_x, val_y, test_y = train_test_split(rest_x, rest_y, test_size=0.5, random_state=0)
    model = MLPClassifier((32,), alpha=config["alpha"], learning_rate_init=config["rate"], random_state=config["seed"])
    for _ in range(15):
        model.partial_fit(x, y, classes=range(10))
        val_loss = log_loss(val_y, model.predict_proba(val_x))
        tune.report({"val_loss": val_loss, "test_accuracy": model.score(test_x, test_y)})


def run(logs, name, searcher=None):
    space = {"rate": tune.grid_search([0.003, 0.02]), "alpha": tune.grid_search([0.001, 0.1]), "seed": 0}
    tuning = tune.TuneConfig(metric="val_loss", mode="min", search_alg=searcher, reuse_actors=True)
    storage = tune.RunConfig(name=name, storage_path=str(logs), callbacks=logger_callbacks(), verbose=0)
    tune.Tuner(train, param_space=space, tune_config=tuning, run_config=storage).fit()
    return Sweep(logs / name)


def main():
    logs = Path(sys.argv[1] if len(sys.argv) > 1 else "runs").resolve() / time.strftime("digits_%Y-%m-%d_%H-%M-%S")
    search = run(logs, "search")
    confirmation = run(logs, "confirm", ConfirmSearch(search, top=2, max_seeds=5))
    print(f"The logs are in {logs}\n\nThe search: {search.verdict}\n\nThe confirmation: {confirmation.verdict}\n")

    # The recorded goal, val_loss, selects the epoch at which each run's test accuracy is read.
    Sweep(logs / "confirm", "test_accuracy", "max").table(logs / "test_scores.md", rows=["alpha", "rate"])
    print((logs / "test_scores.md").read_text())


if __name__ == "__main__":
    main()
