"""The default warm-up: a cheap wave that passes through the sizes of batch that will be measured.

Engines compile and tune kernels when they first meet a size, and all streams pause meanwhile.
"""

import math
from collections.abc import Iterator

from msgspec.structs import replace

from pertoken import workloads
from pertoken.load.job import Job
from pertoken.workloads.prompt import Prompt

# Whole prompts are sent until they would fill this many tokens: two of vLLM's usual prefill steps.
_PREFILL_TOKENS = 16_384
_SHORT_INPUT = 64
_LONGEST_OUTPUT = 8
# To guess how many requests a rate keeps in flight.
_USUAL_TPOT, _USUAL_OUTPUT = 0.025, 256
_LARGEST_WAVE = 1024


def wave_size(job: Job, first_wave: int, most: float) -> int:
    """The most requests that this shard is likely to have in flight, up to `most`."""
    load = job.load
    rate = max(load.ramp.start, load.ramp.end) if load.ramp else load.rate
    if not rate:
        return first_wave
    output = (workloads.kind(job.workload).mean_lengths() or (0, _USUAL_OUTPUT))[1]
    likely = min(rate * output * _USUAL_TPOT / job.shard[1], _LARGEST_WAVE, most)
    return max(first_wave, math.ceil(likely))


def waves(job: Job, prompts: Iterator[Prompt], size: int) -> Iterator[list[Prompt]]:
    """Groups of 1, 2, 4 and so on whole prompts for each replica, and then one full wave.

    Each group is sent when the one before has ended.
    """
    replicas = max(job.target.replicas, len(job.target.urls), len(job.target.prefill_urls))
    count = replicas
    while True:
        group = [_shortened(job, next(prompts), number) for number in range(count)]
        yield group
        tokens = sum(prompt.input_tokens or _PREFILL_TOKENS for prompt in group) / replicas
        if count >= size:
            return
        if 2 * tokens > _PREFILL_TOKENS or 2 * count >= size:
            break
        count *= 2
    yield [_cut(job, _shortened(job, next(prompts), n), n) for n in range(size)]


def _shortened(job: Job, prompt: Prompt, number: int) -> Prompt:
    """Replies of different lengths make the batch shrink through many sizes as they end."""
    return replace(
        prompt,
        output_tokens=min(prompt.output_tokens, _LONGEST_OUTPUT - number % (_LONGEST_OUTPUT - 2)),
        session=number if job.target.routing == "session" else None,
    )


def _cut(job: Job, prompt: Prompt, number: int) -> Prompt:
    if not job.workload.generates:
        return prompt  # Such requests are quick.
    if job.workload.sends_messages:
        text = f"{job.salt} {job.shard[0]} {number}"[::-1]
        return replace(prompt, content=[{"role": "user", "content": text}])
    return replace(prompt, content=prompt.content[:_SHORT_INPUT])
