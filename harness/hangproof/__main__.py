import sys

from hangproof.cli import main

sys.exit(main())
