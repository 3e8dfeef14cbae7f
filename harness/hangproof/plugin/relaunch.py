"""Lightning's `ddp` starts its other ranks by running its own script again. In a watched test, that is this."""

import os
import pickle
import sys

REQUEST = "HANGPROOF_TEST_REQUEST"

if __name__ == "__main__":
    with open(os.environ[REQUEST], "rb") as file:
        sys.path[:] = pickle.load(file)
        request = pickle.load(file)
    from hangproof.plugin import in_rank

    in_rank.run_test(request, relaunched=True)
