# LoRA on an int8 base with 8-bit AdamW, for one GPU. Needs the bitsandbytes extra.
#   gradattr train --config train/llama2-7b-lora-8bit --data rows.jsonl --out run
model: meta-llama/Llama-2-7b-hf
quantize: int8
dtype: bfloat16
activation_checkpointing: true
max_length: 1024
params: lora
lora_rank: 16
lora_alpha: 32
lora_dropout: 0.05
lora_targets: [all-linear]
holdout: 0.02
epochs: 3
batch_size: 64
micro_batch_size: 4
optimizer: adamw-8bit
lr: 2e-4
warmup: 0.03
