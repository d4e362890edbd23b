# The warm-up of LESS (Xia et al., 2024): LoRA on 5% of the rows, with a checkpoint after each of 4 epochs.
#   gradattr train --config train/llama2-7b-less --data pool.jsonl --out warmup
model: meta-llama/Llama-2-7b-hf
dtype: bfloat16
chat_format: tulu
max_length: 2048
params: lora
lora_rank: 128
lora_alpha: 512
lora_dropout: 0.1
lora_targets: [q_proj, k_proj, v_proj, o_proj]
fraction: 0.05
epochs: 4
batch_size: 128  # its script adds up 32 rows on each device
micro_batch_size: 1
lr: 2e-5
schedule: linear
warmup: 0.03
