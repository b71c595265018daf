# The study that filled results/run.
hosts:
  box: {gpu: h100, gpu_count: 1}
deployments:
  - name: steady
    model: models/dense
    engine: sim
    max_model_len: 4096
    flags: {kv-cache-dtype: fp8}
    args: --speed-up 4
    workload: {input_tokens: 3000, output_tokens: 4}
    load: {concurrency: 2}
  - name: searched
    model: models/dense
    engine: sim
    max_model_len: 4096
    args: --speed-up 4
    workload: {input_tokens: 3000, output_tokens: 4}
    load: auto
prices: {h100: 2}
slo: {median_ttft: 1s}
traffic: {peak: 20, mean: 8}
