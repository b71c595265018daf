# pertoken tune studies/hopper-tuning.yaml --max-time 15m
name: hopper-tuning

prices:
  h100: {price: 1.91, source: CloudRift, date: 2026-01}
  h200: {price: 2.06, source: CloudRift, date: 2026-01}

deployments:
  - model: Qwen/Qwen3-8B
    args: --load-format dummy   # random weights in the real model's shape

workload: {input_tokens: 1000, output_tokens: 150}
load: {concurrency: auto}
slo: {p99_ttft: 1s, p99_tpot: 25ms}
