"""`hangproof watch` puts this folder on PYTHONPATH, so that any Python under it attaches as it starts.

It must load in every Python, and then step aside for the `sitecustomize` that it hides.
"""

import os
import sys

_here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _here]

try:
    if "hangproof" not in sys.modules:  # this Python may not have it installed
        import importlib.util

        _package = os.path.join(os.path.dirname(os.path.dirname(_here)), "__init__.py")
        _spec = importlib.util.spec_from_file_location("hangproof", _package)
        assert _spec and _spec.loader
        _module = importlib.util.module_from_spec(_spec)
        _spec.loader.exec_module(_module)
        sys.modules["hangproof"] = _module
    __import__("hangproof.rank.watched").rank.watched.begin()
except Exception as error:
    sys.stderr.write("hangproof: warning: cannot watch " + sys.executable + " (" + str(error) + ")\n")

_this = sys.modules.pop("sitecustomize")
try:
    __import__("sitecustomize")
except ImportError as error:
    if getattr(error, "name", "sitecustomize") != "sitecustomize":
        raise
    sys.modules["sitecustomize"] = _this
