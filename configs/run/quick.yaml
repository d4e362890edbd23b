# Choose 5% of the rows for a task, after a short LoRA warm-up with two checkpoints.
#   gradattr run run/quick --model M --data pool.jsonl --target task.jsonl --out work
train:
  params: lora
  fraction: 0.05
  epochs: 2
  batch_size: 8
  lr: 2e-4
  schedule: linear
collect:
  transform: adam
  proj_dim: 8192
score:
  aggregate: mean
select:
  fraction: 0.05
