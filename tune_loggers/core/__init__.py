"""Values, flattening, steps and options: what everything else builds on."""

import os

#: The working directory when the package was imported, which is mostly before a script changes it.
try:
    DIRECTORY_AT_IMPORT: str | None = os.getcwd()
except OSError:  # It has been deleted.
    DIRECTORY_AT_IMPORT = None
