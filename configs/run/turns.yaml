# Choose 5% of the rows for a task: LESS's steps after a small LoRA warm-up, and targets that take turns to pick.
#   gradattr run run/turns --model M --data pool.jsonl --target task.jsonl --out work
train:
  params: lora
  lora_dropout: 0.1
  fraction: 0.05
  epochs: 4
  batch_size: 8
  lr: 2e-4
  schedule: linear
  warmup: 0.03
collect:
  transform: less
  proj_dim: 8192
select:
  fraction: 0.05
  quota: true
  dedupe: 0.8
