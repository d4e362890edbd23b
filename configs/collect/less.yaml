# Gradients as LESS (Xia et al., 2024) takes them, from a warmed-up adapter.
#   gradattr collect --config collect/less --checkpoints warmup --data train.jsonl --target target.jsonl
params: lora
transform: less
proj_dim: 8192
max_length: 2048
dtype: bfloat16
