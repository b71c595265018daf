"""What each finding means, for the manual. `make docs` writes its page of findings from this."""

from typing import NamedTuple

from pertoken.records.finding import Code, Severity


class Definition(NamedTuple):
    severities: tuple[Severity, ...]
    # When it is raised, with its thresholds, in Markdown.
    meaning: str
    # General advice. Each finding that is raised has a remedy for its own case.
    advice: str


DEFINITIONS: dict[str, dict[Code, Definition]] = {
    "Failed or damaged runs": {
        "run-failed": Definition(
            ("invalid",),
            "The servers did not start, no request was recorded, or none was sent in a steady "
            "run's window.",
            "Fix the cause that the message names, and run it again. The run's folder holds the "
            "logs.",
        ),
        "interrupted": Definition(
            ("invalid",),
            "The run was stopped or killed, or a replica died during it.",
            "Run it again. A study resumes where it stopped.",
        ),
        "records-damaged": Definition(
            ("invalid",),
            "`requests.jsonl` does not match the count and checksum that the run wrote, so the "
            "run has no figures. A run of version 0.1 has neither. It is checked against the "
            "count that its trial asked for, its requests' numbers and its end time.",
            "Restore the file from a copy, or run the study again.",
        ),
        "samples-skipped": Definition(
            ("info",),
            "Damaged lines in a file of engine, GPU or host samples were left out.",
            "Nothing, for throughput and latency. If you need energy or GPU findings, measure "
            "again.",
        ),
        "failed-requests": Definition(
            ("invalid", "warning"),
            "Requests failed, and the latencies leave them out. The run is invalid if more than "
            "1% did. Failures outside a steady run's window are only a warning.",
            "Find the cause in the message or in the server's log. If the server was overloaded, "
            "lower the load.",
        ),
        "rate-limited": Definition(
            ("invalid", "warning"),
            "Requests got HTTP 429, so the figures show a quota and not the server's capacity. "
            "The run is invalid if more than 1% did.",
            "Lower the rate or the concurrency, or have the quota raised.",
        ),
        "proxy-timeout": Definition(
            ("invalid",),
            "Requests got HTTP 504 or 524, or were cut off after equally long silences, so the "
            "slowest ones are missing from the latencies. An imported run gets it if it lost "
            "requests and its P99 TTFT is just under a usual timeout.",
            "Raise the proxy's read timeout, or lower the load.",
        ),
    },
    "The load": {
        "overloaded": Definition(
            ("warning",),
            "Requests arrived faster than they finished, and the backlog was still growing. "
            "Latency would keep rising in a longer run, so this run meets no SLO and never "
            "wins.\n\n"
            "The backlog is the requests that were due and had not ended, so a wait behind a "
            "concurrency limit counts. It is judged over a span: a steady run's window, or the "
            "later half of a whole run's arrivals. Near capacity the backlog varies widely by "
            "chance, so its growth alone proves nothing. In the later half of the span, the "
            "server must also have delivered fewer tokens than the rate asks for. With N arrivals "
            "in the span, one of these must hold:\n\n"
            "- A queue formed. The backlog grew, output fell 2% short, and the wait for a first "
            "token grew by both 20% of a reply's decoding time and 3% of the span.\n"
            "- The batch grew in a steady window. The backlog grew by 3 √N, and output fell 4% "
            "short.\n"
            "- The batch grew in a whole run of at least 1.25 request lifetimes. The backlog grew "
            "by 4 √N, and output fell short by both 4% and 2.5 / √N.\n"
            "- A steady run was stopped because of its backlog.\n\n"
            "Under a ramp or a trace, only a queue counts. A run whose load generator paused is "
            "not judged.",
            "Lower the rate or add replicas. `load: auto` finds the highest rate that holds.",
        ),
        "not-steady": Definition(
            ("warning",),
            "The run shows how its load began or ended, and not what the server sustains. One of "
            "these holds:\n\n"
            "- In a whole run, ramp-up and drain lowered throughput by over 20%. This is judged "
            "from 16 requests in flight, or if requests take 5 s.\n"
            "- In a whole run with 16 users or more, the users sent their prompts in waves or all "
            "at once, and TTFT was three times the fastest; or the opening burst raised P99 TTFT "
            "by half. A server that never had room for 75% of the users is not judged.\n"
            "- A steady run's window is shorter than one request lifetime.\n"
            "- In a steady run at a rate, the backlog grew by 2.5 √N for N arrivals while output "
            "fell 4% short, which is too little for `overloaded`.\n"
            "- In a steady run at a concurrency, the halves of the window differ by 25% in "
            "throughput.\n"
            "- A search stopped this probe once it had clearly missed the SLO. Its latencies are "
            "lower bounds, and it meets no SLO.\n\n"
            "Bursts, ramps, traces and conversations have no steady state, and never get this "
            "finding.",
            "Leave `requests` and `duration` out of the study's load, or use `bench --steady`. "
            "For a longer window, give `duration` beside `steady: true`.",
        ),
        "queueing": Definition(
            ("warning",),
            "The median request waited in the server twice as long as it was served, or the "
            "concurrency limit delayed it by more than its E2EL. Waits under 250 ms do not count.",
            "Lower the load or add replicas, and set an SLO so that such a run cannot win.",
        ),
        "client-bound": Definition(
            ("warning",),
            "The load generator may have been the limit. It used 90% of a core, waited for a core "
            "25% of the time, read or sent 50 ms late at P99, or paused for half a second after "
            "the ramp. In a sped-up simulation, it means that the machine could not keep up.",
            "Give it a core of its own, or add processes with `workers`. In a simulation, lower "
            "`--speed-up`.",
        ),
        "few-samples": Definition(
            ("info",),
            "Fewer than 100 requests completed, so the P99 shows little more than the slowest one.",
            "Send at least 100 requests for a P99, and 1,000 for a stable one.",
        ),
    },
    "Prompts and replies": {
        "output-short": Definition(
            ("warning",),
            "Replies were more than 5% shorter than asked.",
            "Check that the server honours `ignore_eos`, and that `max_model_len` has room for "
            "the reply.",
        ),
        "output-long": Definition(
            ("warning",),
            "Replies were more than 5% longer than their limit.",
            "If the server knows only `max_tokens`, set `legacy_max_tokens`.",
        ),
        "prompt-drift": Definition(
            ("warning",),
            "The server's count of prompt tokens is more than 10% off, after allowing for a chat "
            "template.",
            "Use the served model's own tokenizer, and check that prompts are not truncated.",
        ),
        "buffered-stream": Definition(
            ("warning",),
            "Over half of the chunks arrived together with the one before, or chunks held over 10 "
            "tokens. TTFT, TPOT and ITL may then not show when the tokens were made.",
            "Turn off buffering and compression in any proxy, and have the server stream every "
            "token.",
        ),
        "unintended-cache-hits": Definition(
            ("warning",),
            "The prefix cache's hit rate was 5 percentage points above what the workload repeats "
            "on purpose, so throughput and TTFT look better than they are.",
            "Send prompts that the server has not seen, restart it, or turn its prefix cache off.",
        ),
        "synthetic-prompts": Definition(
            ("warning",),
            "Made-up prompts were sent to a mixture of experts or to speculative decoding, whose "
            "speed depends on the text.",
            "Cut the prompts from your own text, with `workload: {text: FILE}`.",
        ),
        "tokens-counted-locally": Definition(
            ("info",),
            "The server sent no token counts, or left tokens out of them, such as the reasoning or "
            "all choices but one. pertoken counted the tokens itself, if it had a tokenizer.",
            "Have the server honour `stream_options.include_usage`, or name its tokenizer.",
        ),
        "rows-skipped": Definition(
            ("info",),
            "Some rows of the workload's file were too long for the model, and were not sent.",
            "Raise `max_model_len` to send them.",
        ),
        "workload-file": Definition(
            ("info",),
            "This says what was found in the workload's file, and how its rows were sent.",
            "If a column was misread or missed, name it with `columns`.",
        ),
    },
    "The server": {
        "server-stall": Definition(
            ("warning",),
            "A replica with requests in flight sent nothing for at least a second. That silence "
            "was also ten times its usual gap between chunks, and three times what the waiting "
            "prompts take to prefill. Sped-up simulations and pauses of the load generator do not "
            "count.",
            "Look in its log for a kernel that was compiled then, and for other work on the host. "
            "A longer warm-up avoids a compilation.",
        ),
        "kv-exhausted": Definition(
            ("warning",),
            "The KV cache ran out, so the engine preempted requests and computed them again.",
            "Lower the concurrency, or make room with more tensor parallel or an FP8 KV cache.",
        ),
        "cache-not-hit": Definition(
            ("warning",),
            "A cache tier had no proven hits, its store died or stayed empty, or it made TTFT "
            "worse. No gain is claimed for it.",
            "Look in the logs of the store and the replicas. If the store was hardly needed, "
            "raise `working_set` above 1.",
        ),
        "replica-imbalance": Definition(
            ("warning",),
            "One replica got over 1.5 times as many requests as another, beyond chance.",
            "Look in the log of the one with fewest for a late start or a slow GPU. Session "
            "routing needs many more users than replicas.",
        ),
        "profiled": Definition(
            ("warning",),
            "The server's profiler ran during the load, and slowed it.",
            "For a cost, measure without `--profile`.",
        ),
        "random-weights": Definition(
            ("info",),
            "The model ran with random weights, as with `--load-format dummy`.",
            "For a mixture of experts or speculative decoding, confirm the figures with the real "
            "weights.",
        ),
    },
    "Comparisons": {
        "quality-worse": Definition(
            ("invalid",),
            "The deployment's answers are worse than its baseline's, beyond noise and tolerance.",
            "Undo the setting that harms them, or raise `tolerance` if you accept the loss.",
        ),
        "unequal-load": Definition(
            ("warning",),
            "Set-ups that are ranked together share no load, or the lengths of their requests "
            "differ by 10% and beyond chance. The answers of searches count as one load.",
            "Measure every set-up with the same workload and loads, and with `ignore_eos` on.",
        ),
        "version-drift": Definition(
            ("warning",),
            "Set-ups that are ranked together ran on different versions of one engine.",
            "Pin one version on every host, unless the versions are what you compare.",
        ),
        "noisy-repeats": Definition(
            ("warning",),
            "The throughputs of a trial's repeats span over 20% of their mean, or one repeat was "
            "invalid.",
            "Look for other work on the host, add a warm-up, or make the runs longer.",
        ),
        "not-saturated": Definition(
            ("info",),
            "Only one load was measured, or throughput still rose by 15% for each doubling of the "
            "load.",
            "Measure a higher load too, since tokens may be cheaper there.",
        ),
    },
    "The bill": {
        "gpu-count-assumed": Definition(
            ("warning",),
            "`bench` was given `--gpu` without `--gpu-count`, so the cost is for one GPU behind "
            "each URL.",
            "Give `--gpu-count`, or a price for the whole machine.",
        ),
        "unpriced": Definition(
            ("info",),
            "A price is missing, or the GPU is unknown.",
            "Give the price with `--price`, and the GPU with `--gpu` when you measure or import.",
        ),
        "gpus-unused": Definition(
            ("info",),
            "The bill covers GPUs that the run did not use.",
            "Add replicas, or set `bill: used` to pay only for the GPUs that served.",
        ),
    },
    "The hardware": {
        "gpu-xid": Definition(
            ("invalid", "warning", "info"),
            "The driver logged an Xid error, or an NVSwitch logged an SXid. The severity depends "
            "on the error's code, and on whether it was fatal.",
            "Take the action that the finding gives for that code.",
        ),
        "gpu-unreachable": Definition(
            ("invalid", "warning"),
            "A GPU stopped answering, or the driver could not initialise or use it.",
            "Run `pertoken doctor` on its host. It may need a reset or a power cycle.",
        ),
        "gpu-reset-failed": Definition(
            ("invalid", "warning"),
            "`pertoken doctor` saw a GPU that did not come back from a reset.",
            "Give it no work. `pertoken doctor --recover ADDRESS` shows what can be tried.",
        ),
        "gpu-memory-errors": Definition(
            ("invalid", "warning", "info"),
            "`pertoken doctor` saw uncorrectable memory (ECC) errors, a memory repair that is due "
            "or has failed, or a corrupt InfoROM.",
            "Reset the GPU if a repair is due. If one failed, have the supplier check the GPU.",
        ),
        "gpu-fabric": Definition(
            ("invalid", "warning"),
            "`pertoken doctor` saw an NVLink fabric that is not ready, is unhealthy or is "
            "degraded.",
            "Check that NVIDIA's Fabric Manager runs at the driver's version, and read its log.",
        ),
        "host-bound": Definition(
            ("warning",),
            "The busiest GPU worked under 70% of the time with requests in progress, while one "
            "server process used 90% of a core. The same GPU may do better in another host.",
            "Put a second replica on each GPU, add API servers (`--api-server-count` in vLLM), or "
            "use a host with faster cores.",
        ),
        "gpu-throttled": Definition(
            ("warning",),
            "A GPU had a thermal, hardware or power-brake slowdown.",
            "Check its cooling and power supply, or use another host.",
        ),
        "gpu-shared": Definition(
            ("warning",),
            "Another process used the GPU, and its work is in this run's speed and energy.",
            "Stop it, or choose other GPUs with `CUDA_VISIBLE_DEVICES`, and run again.",
        ),
        "gpu-link-degraded": Definition(
            ("warning",),
            "Under load, a GPU's PCIe link stayed below its full width or generation.",
            "Check the slot, the riser and the BIOS. A link that narrowed after a reset needs a "
            "power cycle.",
        ),
        "hardware-mismatch": Definition(
            ("warning",),
            "The GPUs that the study declares are not those that were found. The run is billed by "
            "what was found.",
            "Correct `gpu` and `gpu_count`, or leave them out.",
        ),
        "gpu-idle": Definition(
            ("info",),
            "The busiest GPU worked under 70% of the time with requests in progress, and the run "
            "is not `host-bound`.",
            "Check that the engine is a GPU build. If it is, try a second replica on each GPU, or "
            "more or faster cores.",
        ),
        "gpu-power-capped": Definition(
            ("info",),
            "A GPU was at its power cap for at least 10% of the run, as busy GPUs often are.",
            "Compare it only with GPUs that have the same cap.",
        ),
        "gpu-vfio-risk": Definition(
            ("info",),
            "`pertoken doctor` saw a GPU that is bound to VFIO for virtual machines, and is of a "
            "kind that can hang when it is reset.",
            "No fix is confirmed. The finding lists what others have tried.",
        ),
        "hardware-unverified": Definition(
            ("info",),
            "The GPUs were declared or imported, and not detected.",
            "Check them on the server, since the cost depends on them.",
        ),
    },
}
