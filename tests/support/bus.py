"""A message bus between real processes."""

import json
import threading
from collections import defaultdict

from support import files
from tune_loggers import DistributedWriter


class Bus:
    """Broadcasts JSON to every process, and loses each process's first ``drop`` messages."""

    is_active = True

    def __init__(self, inboxes, index, drop=0):
        self._inboxes, self._drop = inboxes, drop
        self._handlers = defaultdict(list)
        threading.Thread(target=self._listen, args=(inboxes[index],), daemon=True).start()

    def _listen(self, inbox):
        for message in iter(inbox.get, None):
            event, args, kwargs = json.loads(message)
            for handler in self._handlers[event]:
                handler(*args, **kwargs)

    def on(self, event, fn):
        self._handlers[event].append(fn)

    def emit(self, event, *args, **kwargs):
        self._drop -= 1
        for inbox in self._inboxes if self._drop < 0 else ():
            inbox.put(json.dumps([event, args, kwargs]))


def log_over_a_lossy_bus(inboxes, index, root):
    writer = DistributedWriter.get_instance(root / "unused").plugin(Bus(inboxes, index, drop=1))
    for step in range(2000):
        writer.add_scalar(f"w{index}", step, step)
    if index == 1:  # The other just ends.
        writer.flush()
        assert len(files.scalars(root / "logs")["w1"]) == 2000
