"""Tables to people: files and pictures. Each module loads on first use, so ``--help`` need not wait for pandas."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
