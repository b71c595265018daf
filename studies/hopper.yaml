# "Fifty requests at once" in docs/study.md. Run it on each machine.
name: hopper

prices:
  h100: {price: 1.91, source: CloudRift, date: 2026-01}
  h200: {price: 2.06, source: CloudRift, date: 2026-01}

workload: {input_tokens: 100, output_tokens: 600}
load: {requests: 50, repeats: 3}

deployments:
  - &model
    model:
      - Qwen/Qwen2.5-1.5B-Instruct
      - Qwen/Qwen3-4B
      - deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B
    replicas: 1
    max_model_len: 4096
    args: --load-format dummy   # random weights in the real model's shape

  - <<: *model
    model: [Qwen/Qwen3-VL-2B-Instruct, google/gemma-3-4b-it]
    args: --load-format dummy --language-model-only
