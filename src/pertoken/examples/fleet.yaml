# We must serve Qwen3-32B to 40 requests a second at peak and 8 at night, within our SLO.
# Which GPU, how many, what does it cost a month, and is an API cheaper?
# Put in your own hosts. "pertoken run --simulate" rehearses it without any.
name: fleet

hosts:                        # each is one copy of a fleet
  h100: {ssh: user@h100.example.com, runtime: docker, gpu: h100, gpu_count: 2}
  h200: {ssh: user@h200.example.com, runtime: docker, gpu: h200, gpu_count: 2}

prices:                       # USD per GPU-hour
  h100: {price: 1.91, source: CloudRift, date: 2026-01}
  h200: {price: 2.06, source: CloudRift, date: 2026-01}

deployments:
  - {model: Qwen/Qwen3-32B, tensor_parallel: 2, max_model_len: 4096}

workload: {input_tokens: 1000, output_tokens: 300}
slo: {p99_ttft: 2s, p99_tpot: 50ms}
load: auto                    # finds the highest rate that each copy sustains within the SLO

traffic: {peak: 40, night: 8} # requests a second; or {peak: 40, mean: 18}, or {path: requests.csv}
headroom: 20%
api_prices: {input: 0.29, output: 0.59}   # USD per million tokens; put in your provider's
