"""Make the folders beside this file, by running each tool on a tiny model. The tests do not need the tools.

    pip install lightning transformers accelerate hydra-core stable-baselines3 tensorflow
    python make.py

Weights are replaced by empty files, and the paths in the logs begin with /tmp/other_tools.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

WORK = Path("/tmp/other_tools")
WEIGHTS = (".ckpt", ".safetensors", ".pt", ".pth", ".bin", ".zip", ".keras", ".npz")


def fit_lightning(root, lr, seed, epochs, loggers=None, resume=None, **hparams):
    import lightning
    import torch
    from lightning.pytorch.loggers import CSVLogger

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.save_hyperparameters(hparams)
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch):
            self.log("train_loss", loss := (self.layer(batch) - 3 * batch).square().mean())
            return loss

        def validation_step(self, batch):
            self.log("val_loss", (self.layer(batch) - 3 * batch).square().mean())

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), float(lr))

    lightning.seed_everything(seed)
    data = torch.utils.data.DataLoader(torch.linspace(-1, 1, 8)[:, None], batch_size=4)
    settings = {"log_every_n_steps": 1, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(logger=loggers or CSVLogger(root), max_epochs=epochs, **settings)
    trainer.fit(Model(), data, data, ckpt_path=resume, weights_only=False)
    return trainer.checkpoint_callback.best_model_path


def lightning_requeued():
    """Two learning rates, of which the better is interrupted and goes on in the next ``version_N``."""
    import numpy as np

    def fit(lr, epochs, resume=None):
        hparams = {"learning_rate": np.float64(lr), "random_seed": 0, "data": Path("/data")}
        return fit_lightning(WORK / "lightning_requeued", lr, 0, epochs, resume=resume, **hparams)

    fit(0.1, 6, resume=fit(0.1, 2))
    fit(0.05, 6)


def hydra_job():
    import hydra
    from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

    @hydra.main(version_base=None)
    def main(config):
        job = hydra.core.hydra_config.HydraConfig.get().runtime.output_dir
        loggers = [CSVLogger(job, "csv"), TensorBoardLogger(job, "tensorboard")]
        fit_lightning(job, config.lr, config.seed, 3, loggers, hidden=1)

    sys.argv[1:] = ["--multirun", "+lr=0.1,0.01", "+seed=0", f"hydra.sweep.dir={WORK}/hydra"]
    main()


def hugging_face():
    """``best`` keeps its state and reports to TensorBoard; ``plain`` has only its checkpoints."""
    import transformers

    for name, lr in (("best", 0.05), ("plain", 0.0001)):
        transformers.set_seed(0)
        size = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 4}
        model = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=4, **size))
        rows = [{"input_ids": [n % 2 + 1] * 2, "labels": n % 2} for n in range(8)]
        every = dict.fromkeys(("eval_strategy", "save_strategy", "logging_strategy"), "epoch")
        arguments = transformers.TrainingArguments(
            str(WORK / "hugging_face" / name),
            learning_rate=lr,
            num_train_epochs=3,
            per_device_train_batch_size=4,
            report_to="tensorboard",
            load_best_model_at_end=True,
            save_total_limit=2,
            use_cpu=True,
            **every,
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)
        trainer.train()
        trainer.save_model()
        if name == "best":
            trainer.save_state()


def stable_baselines():
    """As the RL Zoo lays a run out: a monitor file for each environment, and the arguments below the task's name."""
    from collections import OrderedDict

    import yaml
    from stable_baselines3 import A2C
    from stable_baselines3.common.env_util import make_vec_env

    for seed in (1, 2):
        run = WORK / "stable_baselines" / f"CartPole-v1_{seed}"
        (run / "CartPole-v1").mkdir(parents=True)
        (run / "CartPole-v1/args.yml").write_text(yaml.dump(OrderedDict(algo="a2c", env="CartPole-v1", seed=seed)))
        (run / "CartPole-v1/config.yml").write_text(yaml.dump(OrderedDict(n_envs=2, learning_rate=0.001)))
        environments = make_vec_env("CartPole-v1", 2, seed, monitor_dir=str(run))
        A2C("MlpPolicy", environments, 0.001, seed=seed).learn(200).save(run / "CartPole-v1.zip")


def keras_runs():
    """``csv`` validates in every second epoch."""
    import keras
    import numpy as np

    x, root = np.linspace(-1, 1, 8)[:, None], WORK / "keras"
    (root / "csv").mkdir(parents=True)
    (root / "csv/config.json").write_text('{"lr": 0.1}')
    for callback, every in (
        (keras.callbacks.CSVLogger(root / "csv/training.csv"), 2),
        (keras.callbacks.TensorBoard(root / "tensorboard", write_graph=False), 1),
    ):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        model.compile(keras.optimizers.SGD(0.1), "mse")
        model.fit(x, 3 * x, epochs=4, validation_data=(x, 3 * x), validation_freq=every, callbacks=[callback])


if __name__ == "__main__" and sys.argv[1:]:
    import socket

    socket.gethostname = lambda: "host"  # Event files are named by it.
    globals()[sys.argv[1]]()
elif __name__ == "__main__":
    shutil.rmtree(WORK, ignore_errors=True)
    WORK.mkdir()
    script = shutil.copy(__file__, WORK)
    for tool in (lightning_requeued, hydra_job, hugging_face, stable_baselines, keras_runs):
        subprocess.run([sys.executable, script, tool.__name__], check=True, cwd=WORK, env=os.environ)
    for path in WORK.rglob("*"):
        if path.suffix in WEIGHTS:
            path.write_bytes(b"")
    for folder in filter(Path.is_dir, WORK.iterdir()):
        shutil.rmtree(target := Path(__file__).parent / folder.name, ignore_errors=True)
        shutil.copytree(folder, target)
