# Choose 5% of the rows for a task: a LoRA warm-up, the best transform for it, and targets that take turns to pick.
#   gradattr run run/turns --model M --data pool.jsonl --target task.jsonl --out work
train:
  params: lora
  fraction: 0.05
  epochs: 2
  batch_size: 8
  lr: 2e-4
  schedule: linear
collect:
  transform: auto
  proj_dim: 8192
select:
  fraction: 0.05
  quota: true
  dedupe: 0.8
