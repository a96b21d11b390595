"""A backend whose samples are written in its prompt, for votes with a known outcome."""

import nbkit
from nbkit.engines.backend import OPTIONS
from nbkit.engines.runner import BackendRunner
from nbkit.models.seeding import sample_seeds
from nbkit.plugin import Backend, Capabilities, Report, Step

_SEEDS = sample_seeds(0, 20)


class Reciter(Backend):
    """Under `seed=0`, the samples of `a|b~|c!` are `a`, then `b` cut off, then a failure."""

    capabilities = Capabilities(logprobs=True, options=OPTIONS)
    concurrency = 4

    def stream(self, request):
        replies = request.messages[-1]["content"].partition("\n")[0].split("|")
        reply = replies[_SEEDS.index(request.config.seed) % len(replies) if request.config.seed else 0]
        if reply.endswith("!"):
            raise RuntimeError("it broke")
        yield Step(piece=reply.removesuffix("~").encode(), logprob=-0.1)
        if reply.endswith("~"):
            yield Report(stop_reason=nbkit.StopReason.LENGTH)


def reciting():
    return nbkit.LLM(BackendRunner(Reciter("reciter", nbkit.ModelConfig())))
