"""How long pricing stored runs again takes: `python benchmarks/repricing.py [RUNS ...]`.

Each run has 1,000 requests of 1,000 streamed tokens, and its own engine and GPU samples. The runs
share one file of requests, by hard links, so that a thousand fit on a small disk. The time and
memory are of the whole `pertoken report --json` process, start-up included.

With --page, it times keystrokes in the page of 108 runs instead, in Chromium.
"""

import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from msgspec.structs import replace

from pertoken import store
from pertoken.records.request import ClientFacts, Request
from pertoken.records.run import Run
from pertoken.records.samples import EngineSample, GpuSample
from pertoken.records.written import Written
from pertoken.spec.deployment import Deployment
from pertoken.spec.load import Load
from pertoken.spec.trial import Gpus, Trial
from pertoken.spec.workload import Random

REQUESTS = TOKENS = 1000
USERS, SECONDS = 50, 210
GPUS = ("h100-sxm", "h200", "b200", "pro6000-se", "rtx5090")
LOADS = (8, 16, 32, 64, 128)
MOST_SECONDS, MOST_MB = 3, 500
PAGE_RUNS, MOST_KEYSTROKE_SECONDS = 108, 0.1
# Seconds from a keystroke until the new figures are painted, and until the charts in view follow.
KEYSTROKE = """async ([input, text]) => {
  const painted = () => new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
  const started = performance.now();
  input.value = text;
  input.dispatchEvent(new Event("input", { bubbles: true }));
  await painted();
  const figures = performance.now() - started;
  while (document.body.matches(".drawing")) await painted();
  return [figures / 1000, (performance.now() - started) / 1000];
}"""


def write_facts(folder: store.RunFolder) -> Written:
    draw = random.Random(0)
    with folder.appending(Request) as append:
        for index in range(REQUESTS):
            gaps = [draw.randint(9000, 11000) for _ in range(TOKENS - 1)]
            sent, ttft = index // USERS * 10.5, draw.uniform(0.1, 0.2)
            e2el = ttft + sum(gaps) / 1e6
            counts = {"input_tokens": TOKENS, "output_tokens": TOKENS}
            times = {"sent": sent, "ended": sent + e2el, "ttft": ttft, "e2el": e2el}
            append(Request(index=index, gaps_us=gaps, **times, **counts))
    with folder.appending(GpuSample) as gpu, folder.appending(EngineSample) as engine:
        for second in range(SECONDS + 1):
            gpu(GpuSample(time=second, gpu="GPU-0", utilization=0.95, watts=600))
            engine(EngineSample(time=second, replica="a", running=USERS, waiting=0, kv_usage=0.5))
    return sum(map(Written.of, folder.lines(Request)), Written())


def write_runs(results: Path, count: int, repeats: int = 2) -> None:
    """Each model is measured on five GPUs at five loads."""
    first = None
    for number, repeat in (divmod(run, repeats) for run in range(count)):
        trial = Trial(
            host="lab",
            gpus=(Gpus(GPUS[number // 5 % 5], 1),),
            deployment=Deployment(model=f"model-{number // 25}", replicas=1),
            workload=Random(input_tokens=TOKENS, output_tokens=TOKENS),
            load=Load(concurrency=LOADS[number % 5]),
            repeat=repeat,
        )
        client = ClientFacts(started=0, ended=SECONDS)
        run = Run(id=store.run_id(trial), status="finished", trial=trial, client=client)
        folder = store.begin(results, run)
        if first is None:
            written = write_facts(first := folder)
        else:
            for file in first.path.glob("*.jsonl"):
                (folder.path / file.name).hardlink_to(file)
        folder.write(replace(run, written=written))


def report(results: Path, count: int, usd: float) -> tuple[float, float]:
    """Seconds and peak megabytes."""
    command = [sys.executable, "-m", "pertoken", "report", str(results), "--json"]
    command += [f"--price={gpu}={usd}" for gpu in GPUS] + ["--slo", f"p99_ttft={usd}s"]
    with tempfile.TemporaryFile() as output:
        started = time.perf_counter()
        process = subprocess.Popen(command, stdout=output)
        _, _, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        output.seek(0)
        rows = [(row["total_output_tokens"], row["usd_per_hour"]) for row in json.load(output)]
    if rows != [(REQUESTS * TOKENS, usd)] * count:
        sys.exit("The report does not hold every run at the new price.")
    return seconds, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def keystrokes() -> int:
    """Every run is a trial of its own, and each keystroke changes every answer."""
    from playwright.sync_api import sync_playwright

    edits = {"price of h200": ("1", "9"), "peak": ("4", "400"), "p99_ttft": ("0.1", "2")}
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        write_runs(Path(scratch), PAGE_RUNS, repeats=1)
        file = Path(scratch) / "report.html"
        command = [sys.executable, "-m", "pertoken", "report", scratch, "-o", str(file)]
        command += [f"--price={gpu}=2" for gpu in GPUS] + ["--traffic=40", "--api-price=0.1/0.4"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(file.as_uri())
        profiler = page.context.new_cdp_session(page)
        profiler.send("Performance.enable", {"timeDomain": "threadTicks"})

        def cpu_seconds() -> float:
            metrics = profiler.send("Performance.getMetrics")["metrics"]
            return float(next(each["value"] for each in metrics if each["name"] == "TaskDuration"))

        # The form is at the top of the screen, with the first ranking and its charts below it.
        page.set_viewport_size({"width": 1280, "height": 1200})
        page.evaluate("document.forms[0].scrollIntoView()")
        print("| Box | Figures, median s | With the charts, median s | Both, mean CPU s |")
        print("|---|--:|--:|--:|")
        medians = []
        for name, texts in edits.items():
            box = page.query_selector(f'[name="{name}"]')
            page.evaluate(KEYSTROKE, [box, texts[-1]])
            page.wait_for_selector("body:not(.drawing)")
            before = cpu_seconds()
            times = [page.evaluate(KEYSTROKE, [box, text]) for text in texts * 10]
            figures, charts = zip(*times, strict=True)
            medians.append(statistics.median(figures))
            cells = (medians[-1], statistics.median(charts), (cpu_seconds() - before) / len(times))
            print(f"| {name} | {' | '.join(f'{seconds:.3f}' for seconds in cells)} |")
    return int(max(medians) > MOST_KEYSTROKE_SECONDS)


def main(counts: list[int]) -> int:
    print("| Runs | First report, s | Peak MB | At a new price and SLO, s | Peak MB |")
    print("|--:|--:|--:|--:|--:|")
    again = {}
    for count in counts:
        with tempfile.TemporaryDirectory() as scratch:
            write_runs(results := Path(scratch), count)
            first = report(results, count, 1)
            again[count] = sorted(report(results, count, usd) for usd in (2, 3, 4))[1]
        figures = " | ".join(f"{seconds:.2f} | {mb:.0f}" for seconds, mb in (first, again[count]))
        print(f"| {count:,} | {figures} |", flush=True)
    fewest, most = min(counts), max(counts)
    seconds, megabytes = again[fewest]
    growth = again[most][0] / seconds
    print(f"\n{most / fewest:g} times the runs take {growth:.1f} times as long.")
    return int(seconds > MOST_SECONDS or megabytes > MOST_MB or growth > most / fewest)


if __name__ == "__main__":
    if sys.argv[1:] == ["--page"]:
        sys.exit(keystrokes())
    sys.exit(main([int(word) for word in sys.argv[1:]] or [100, 1000]))
