import os
import sys

from hangproof.rank.queued import run_script

_words = sys.argv[1 + (sys.argv[1:2] == ["--eager"]) :]
if not _words or not os.path.isfile(_words[0]):
    sys.exit(f"error: no such script: {_words[0]}" if _words else "error: name a script to run")
run_script(*sys.argv[1:])
