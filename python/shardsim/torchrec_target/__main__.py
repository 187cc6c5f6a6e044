import contextlib

from shardsim.protocol import serve
from shardsim.torchrec_target.target import Target

with contextlib.closing(Target()) as target:
    serve(target.answer)
