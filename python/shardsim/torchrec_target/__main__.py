import contextlib
import sys

from shardsim.protocol import serve
from shardsim.torchrec_target.target import Target

with contextlib.closing(Target(sys.argv[1])) as target:
    serve(target.answer)
