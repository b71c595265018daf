# Is it cheaper to batch requests and quantize the KV cache, and do the answers stay as good?
# This measures a small real model on llama.cpp. It needs no GPU, and takes a minute or two.
# The engine is llama-server from PATH, or else the one in pertoken's "cpu" extra.
name: quickstart

deployments:
  - &plain                      # the first deployment is the baseline of the quality check
    name: plain
    model: HuggingFaceTB/SmolLM2-135M-Instruct   # a hub name or a folder
    engine: llama.cpp           # on a GPU, use vllm (the default)
    max_model_len: 256
    args: --threads 1           # several threads wait for each other on a busy machine
    flags: {parallel: 1}        # one request at a time
  - <<: *plain                  # the same, except for these keys
    name: batched
    flags: {parallel: 4, cache-type-k: q8_0}     # four at a time, and 8-bit keys in the KV cache

workload: {input_tokens: 16, output_tokens: 24}

# Four users. The ten seconds are measured after the load has settled.
load: {concurrency: 4, steady: true, duration: 10s}

# Only a run that is this fast can win: time to the first token, and time per token after it.
slo: {median_ttft: 5s, median_tpot: 500ms}

quality: {samples: 4}           # the fewest questions allowed; "auto" asks more

# USD for an hour of each GPU, like "h100: 2.50". A machine without one is "cpu".
prices:
  cpu: {price: 0.10, source: example price}

traffic: {peak: 20, night: 4}   # requests a second, for which the fleet is sized
