# LESS (Xia et al., 2024): LoRA on 5% of the rows for 4 epochs, Adam-normalized gradients at each epoch, the top 5%.
#   torchrun --nproc-per-node 8 -m gradattr run run/less --model M --data pool.jsonl --target task.jsonl --out work
dtype: bfloat16
max_length: 2048
train:
  params: lora
  lora_rank: 128
  lora_alpha: 512
  lora_dropout: 0.1
  lora_targets: [q_proj, k_proj, v_proj, o_proj]
  fraction: 0.05
  epochs: 4
  batch_size: 128
  micro_batch_size: 1
  lr: 2e-5
  schedule: linear
  warmup: 0.03
collect:
  transform: less
  proj_dim: 8192
score:
  aggregate: mean  # for a task with subtasks: group-max, and their column as group_by
select:
  fraction: 0.05
