"""Runs a command with the test device: python -m tests.mock_cuda COMMAND [ARGUMENT...]"""

import os
import sys

from tests.mock_cuda.build import Unavailable
from tests.mock_cuda.loading import enable

if len(sys.argv) < 2:
    sys.exit(__doc__)
try:
    enable()
except Unavailable as error:
    sys.exit(str(error))
os.execvp(sys.argv[1], sys.argv[1:])
