# The study that filled results/quality. `rule-server` runs tests/quality/engine.py.
hosts:
  box: {gpu: cpu}
deployments:
  - {name: sound, model: acme/rules, engine: {command: "rule-server {host} {port} . sound"}}
  - {name: garbage, model: acme/rules, engine: {command: "rule-server {host} {port} . garbage"}}
load: {requests: 2, warmup: 0}
prices: {cpu: 0.1}
quality: {samples: 4}
