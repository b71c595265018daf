# "What a short run would have claimed" and "A blind prediction" in docs/study.md.
name: h200

prices:
  h200: {price: 2.06, source: CloudRift, date: 2026-01}

slo: {p99_ttft: 1s, p99_tpot: 50ms}
traffic: {peak: 200, night: 40}
workload: {input_tokens: 1000, output_tokens: 200}

deployments:
  - &defaults
    model: Qwen/Qwen2.5-7B-Instruct
    replicas: 1
    max_model_len: 4096
    args: --load-format dummy   # random weights in the real model's shape
    load:
      - {rate: auto}
      - {concurrency: 160, requests: 640}   # all users start at once

  - <<: *defaults
    workload: {input_tokens: 1000, output_tokens: 1000}
    load:
      - {rate: 14, duration: 60s}
      - {rate: 14, duration: 120s}

  - <<: *defaults
    flags: {quantization: fp8, kv-cache-dtype: fp8}
    load: auto
