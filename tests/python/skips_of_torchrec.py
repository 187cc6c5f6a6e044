"""A target that declines what the TorchRec target declines on the CPU, and runs nothing.

It declines every other case too, at its first step, with the reason WOULD_RUN.
"""

from shardsim import protocol
from shardsim.torchrec_target import support
from shardsim.torchrec_target.recipe import Recipe

WOULD_RUN = "nothing stands in the way"
SUPPORTS = support.supports(gpu_count=0, max_table_elements=2**28)


class Skips:
    def answer(self, request):
        if request["type"] == "hello":
            names = {"name": "skips", "version": "1", "protocol": protocol.VERSION}
            return {"type": "hello", "supports": SUPPORTS} | names
        if request["type"] == "case":
            self.recipe = Recipe(request, "cpu", None)
            if reasons := list(support.obstacles(request, self.recipe.collections, "cpu")):
                raise protocol.unsupported("; ".join(reasons))
            return {"type": "ready"}
        reason = support.step_obstacle(self.recipe.next_step(request), self.recipe.collections)
        raise protocol.unsupported(reason or WOULD_RUN)


if __name__ == "__main__":
    protocol.serve(Skips().answer)
