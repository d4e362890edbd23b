# Gradients as LESS (Xia et al., 2024) takes them, from a warmed-up adapter.
#   gradattr collect --config collect/less --checkpoints warmup --data train.jsonl --target target.jsonl
params: lora
transform: less
proj_dim: 8192
chat_format: tulu  # as in train/llama2-7b-less; for another warm-up, give its format
max_length: 2048
dtype: bfloat16
