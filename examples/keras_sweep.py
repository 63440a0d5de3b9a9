"""Sweep a Keras classifier's width. Needs the `tensorflow` extra.

Usage: python examples/keras_sweep.py [DIRECTORY]
"""

import sys
from pathlib import Path

import numpy as np
from ray import tune

from tune_loggers import logger_callbacks


def train(config):
    import keras  # in the trial, so that the driver does not wait for it

    points = np.random.default_rng(0).normal(size=(512, 2))
    in_circle = np.linalg.norm(points, axis=1) < 1.2
    layers = [keras.Input((2,)), keras.layers.Dense(config["width"], "relu"), keras.layers.Dense(1, "sigmoid")]
    model = keras.Sequential(layers)
    model.compile(keras.optimizers.Adam(0.03), "binary_crossentropy", metrics=["accuracy"])

    def report(epoch, logs):
        tune.report({**logs, "kernel": model.get_weights()[0]})

    callback = keras.callbacks.LambdaCallback(on_epoch_end=report)
    model.fit(points, in_circle, epochs=5, validation_split=0.25, callbacks=[callback], verbose=0)


if __name__ == "__main__":
    directory = Path(sys.argv[1] if len(sys.argv) > 1 else "runs").resolve()
    results = tune.Tuner(
        train,
        param_space={"width": tune.grid_search([4, 32])},
        tune_config=tune.TuneConfig(max_concurrent_trials=1, reuse_actors=True),
        run_config=tune.RunConfig(storage_path=str(directory), callbacks=logger_callbacks(), verbose=0),
    ).fit()
    print(f"The logs are in {results.experiment_path}")
