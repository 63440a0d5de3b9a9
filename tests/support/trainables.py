import os
import time
from pathlib import Path

from ray import tune

import tune_loggers
from support.waiting import wait_for


class Counting(tune.Trainable):
    """Reports an ``id`` that no other result has. ``marker`` makes it fail once, at ``fail_at``."""

    def setup(self, config):
        self.total = 0.0
        self.logdir_in_setup = self.logdir
        if config.get("fail_in_setup"):
            raise RuntimeError("planned failure")

    def step(self):
        config = self.config
        if self.iteration + 1 == config.get("fail_at") and not os.path.exists(config["marker"]):
            Path(config["marker"]).touch()
            raise RuntimeError("planned failure")
        if "meeting_place" in config:  # PBT can exploit only while both trials run.
            Path(config["meeting_place"], self.trial_id).touch()
            wait_for(lambda: len(os.listdir(config["meeting_place"])) == 2)
        time.sleep(config.get("sleep", 0))
        self.total += config.get("lr", 1)
        late = {"late": {"acc": 0.5}} if self.iteration >= 2 else {}
        return {**late, "score": self.total, "id": int.from_bytes(os.urandom(3), "little")}  # exact in float32

    def save_checkpoint(self, checkpoint_dir):
        return {"total": self.total}

    def load_checkpoint(self, checkpoint):
        self.total = checkpoint["total"]

    def reset_config(self, new_config):
        self.total = 0.0
        return True


class Logged(tune_loggers.Trainable, Counting):
    pass


class LoggedLast(Counting, tune_loggers.Trainable):
    pass
