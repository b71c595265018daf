"""Made-up runs whose right figures follow from their arguments."""

import random

from msgspec.structs import replace

from benchmarks.virtual import Setup, VirtualRun
from pertoken import store
from pertoken.measure.jobs import steady_plan
from pertoken.records.machine import Gpu, Machine
from pertoken.records.request import ClientFacts, Request, Window
from pertoken.records.run import EngineFacts, Reported, Run, SearchFacts, StoreFacts
from pertoken.records.samples import EngineSample, GpuSample
from pertoken.records.written import Written
from pertoken.spec.deployment import Deployment, KvStore
from pertoken.spec.load import Load
from pertoken.spec.price_api import ApiPrice
from pertoken.spec.trial import Gpus, Trial
from pertoken.spec.workload import Random, Sessions

MODEL = "acme/Widget-8B"
# It has 16 slots, and serves at most 21 requests a second.
SMALL_SERVER = Setup("8B", "h100", 200, 100, max_num_seqs=16)


def request(index=0, sent=0.0, ttft=0.1, tpot=0.01, inputs=100, outputs=21, **fields):
    """A healthy request that streams a token to a chunk."""
    e2el = ttft + round(tpot, 6) * (outputs - 1)
    whole = Request(
        index=index,
        sent=sent,
        ended=sent + e2el,
        ttft=ttft,
        visible_ttft=ttft,
        e2el=e2el,
        gaps_us=[round(tpot * 1e6)] * (outputs - 1),
        input_tokens=inputs,
        output_tokens=outputs,
        asked_input_tokens=inputs,
        asked_output_tokens=outputs,
        finish_reason="length",
        status=200,
    )
    return replace(whole, **fields)


def failure(
    index=0, sent=0.0, after=0.05, failure="http", status=503, error="overloaded", **fields
):
    return Request(
        index=index,
        sent=sent,
        ended=sent + after,
        failure=failure,
        status=status,
        error=error,
        **fields,
    )


def closed_loop(
    count=120, concurrency=4, ttft=0.1, tpot=0.01, jitter=0.0, seed=0, replicas=(), **fields
):
    """Each of `concurrency` users sends a request as soon as the last has ended."""
    draw, free, made = random.Random(seed), [0.0] * concurrency, []
    for index in range(count):
        user = free.index(min(free))
        times = {"ttft": ttft, "tpot": tpot}
        times = {name: time * draw.lognormvariate(0, jitter) for name, time in times.items()}
        replica = replicas[index % len(replicas)] if replicas else None
        made.append(request(index, free[user], replica=replica, **times, **fields))
        free[user] = made[-1].ended
    return made


def trial(
    gpu="h100-sxm",
    gpu_count=1,
    concurrency=4,
    *,
    host=None,
    model=MODEL,
    workload=None,
    load=None,
    repeat=0,
    start=0,
    probe=False,
    **deployment,
):
    return Trial(
        host=host or f"{gpu}-box",
        gpus=(Gpus(gpu, gpu_count),),
        deployment=Deployment(model=model, **{"replicas": gpu_count} | deployment),
        workload=workload or Random(input_tokens=100, output_tokens=21),
        load=load or Load(concurrency=concurrency),
        repeat=repeat,
        start=start,
        probe=probe,
    )


def store_run(results, of=None, requests=None, samples=(), client=None, **facts):
    """Store a finished run of a trial. `client` and `facts` replace fields of its records."""
    of = of or trial()
    requests = closed_loop(concurrency=of.load.concurrency or 4) if requests is None else requests
    cards = [each.kind for each in of.gpus if each.kind != "cpu" for _ in range(each.count or 0)]
    gpus = tuple(Gpu(id=f"GPU-{number}", name=kind) for number, kind in enumerate(cards))
    ended = max((each.ended for each in requests), default=1.0)
    run = Run(
        id=store.run_id(of),
        date="2026-01-15T12:00:00+00:00",
        status="finished",
        trial=of,
        machines=(Machine(hostname=of.host, cpu="Made-up CPU", cores=16, gpus=gpus),),
        used_gpus=of.gpus,
        engine=EngineFacts(name="vllm", version="0.32.0"),
        commands={"replica-0": f"vllm serve {of.deployment.model} --port 8000"},
        client=ClientFacts(**{"started": 0.0, "ended": ended, "cpu_share": 0.1} | (client or {})),
        written=sum(map(Written.of, requests), Written()),
    )
    folder = store.begin(results, replace(run, **facts))
    for kind in store.LINE_FILES:
        if lines := [line for line in (*requests, *samples) if isinstance(line, kind)]:
            with folder.appending(kind) as append:
                for line in lines:
                    append(line)
    return folder


def store_hosted(results, price="2/10", requests=None, of=None):
    """A run against a hosted API, which is labelled "acme"."""
    of = replace(of or trial(), host="acme", gpus=())
    facts = {"machines": (), "engine": EngineFacts(), "commands": {}}
    return store_run(results, of, requests, api_price=ApiPrice.parse(price), **facts)


def embeddings(gpu="h100-sxm", concurrency=4, **keys):
    """A trial and its requests. Each user sends 1,000 input tokens a second."""
    workload = Random(endpoint="embeddings", input_tokens=100, ignore_eos=False)
    sent = closed_loop(30 * concurrency, concurrency, outputs=1, asked_output_tokens=None)
    requests = [replace(each, output_tokens=0, finish_reason=None) for each in sent]
    return trial(gpu, 1, concurrency, workload=workload, **keys), requests


def store_virtual(results, load, setup=SMALL_SERVER, seed=0, **facts):
    """Store what the simulator's scheduler does with this load."""
    plan = steady_plan(load, {"p99_ttft": 60}) if load.steady else None
    run = VirtualRun(setup, load, seed, plan).run()
    client = {"ended": run.now, "window": run.client.window}
    return store_run(results, trial(load=load), run.requests, client=client, **facts)


def store_probe(results, goal, answer=False, ttft=0.1, gpu="h100-sxm", window=None, **level):
    """A steady run of a search, with a window of 10 s. Its 21-token replies take 0.2 s + TTFT."""
    load = Load(steady=True, **level)
    if load.rate:
        times = [number / load.rate for number in range(round(13 * load.rate))]
        requests = [request(n, time, ttft, planned=time) for n, time in enumerate(times)]
    else:
        requests = closed_loop(50 * load.concurrency, load.concurrency, ttft)
    client = {"window": Window(start=2, end=12, **window or {})}
    search = SearchFacts(goal=goal, answer=answer)
    return store_run(
        results, trial(gpu, load=load, probe=True), requests, (), client, search=search
    )


def store_imported(results, of=None, name=None, **figures):
    of = of or trial()
    usual = {
        "completed": 120,
        "duration": 9.0,
        "total_input_tokens": 12_000,
        "total_output_tokens": 2_520,
        "median_ttft_ms": 100.0,
        "p99_ttft_ms": 150.0,
        "median_tpot_ms": 10.0,
    }
    reported = Reported(tool="vllm", file="result.txt", figures=usual | figures)
    run = Run(
        id=name or store.run_id(of),
        source="imported",
        status="finished",
        trial=of,
        reported=reported,
    )
    return store.begin(results, run)


def gpu_samples(requests, watts=400.0, cards=1):
    times = [step / 2 for step in range(-1, 2 * int(max(each.ended for each in requests)) + 4)]
    return [
        GpuSample(
            time=time,
            gpu=f"GPU-{card}",
            utilization=0.95,
            watts=watts,
            energy_joules=1e6 + watts * time,
        )
        for time in times
        for card in range(cards)
    ]


def engine_samples(requests, local=0.0, external=0.0, waiting=0.0, replica="127.0.0.1:8000"):
    """One replica's samples, with these shares of the prompt tokens as hits."""
    prompts = sum(each.input_tokens or 0 for each in requests)
    end = max(each.ended for each in requests)
    return [
        EngineSample(
            time=end * step / 10,
            replica=replica,
            edge=step in (0, 10),
            running=4,
            waiting=waiting,
            kv_usage=0.4,
            preemptions=0,
            prompt_tokens=500 + prompts * step / 10,
            local_hit_tokens=70 + prompts * local * step / 10,
            external_hit_tokens=prompts * external * step / 10,
        )
        for step in range(11)
    ]


def store_sessions(
    results, tier, return_ttft, local=0.0, external=0.0, alive=True, stored=10**9, **deployment
):
    """40 users in turn, each with three turns of 2,000 tokens. A first visit takes a second."""
    requests, now = [], 0.0
    for index in range(120):
        turn, user = divmod(index, 40)
        fields = {"turn": turn, "session": user, "shared_tokens": 1900 if turn else 0}
        requests.append(request(index, now, return_ttft if turn else 1.0, inputs=2000, **fields))
        now = requests[-1].ended
    shared = tier in ("folder", "redis")
    kv_cache = KvStore(**{tier: "somewhere:6379"}) if shared else tier
    of = trial(concurrency=1, workload=Sessions(working_set=2), kv_cache=kv_cache, **deployment)
    kv_store = StoreFacts(
        description=f"a made-up {tier}",
        alive=alive,
        stored_bytes=stored,
        read_bytes_per_s=2e9,
        kv_bytes_per_token=131072,
    )
    samples = engine_samples(requests, local, external)
    return store_run(results, of, requests, samples, kv_store=kv_store if shared else None)


def store_study(results, models=(MODEL, "acme/Widget-70B"), repeats=2):
    """Three GPUs at four loads each, with telemetry. Price "h100", "h200" and "rtx5090"."""
    for size, model in enumerate(models, 1):
        for gpu, step, watts in (("h100-sxm", 9, 600), ("h200", 7, 650), ("rtx5090", 20, 500)):
            for concurrency in (1, 4, 16, 64):
                for repeat in range(repeats):
                    slowdown = size * step * (1 + concurrency / 24) / 1000
                    seed = f"{model} {gpu} {concurrency} {repeat}"
                    requests = closed_loop(128, concurrency, 6 * slowdown, slowdown, 0.05, seed)
                    of = trial(gpu, 1, concurrency, model=model, repeat=repeat)
                    samples = [*gpu_samples(requests, watts), *engine_samples(requests)]
                    store_run(results, of, requests, samples)
