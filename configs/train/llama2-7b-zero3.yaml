# Every weight, sharded by ZeRO-3. Needs the deepspeed extra.
#   torchrun --nproc-per-node 8 -m gradattr train --config train/llama2-7b-zero3 --data rows.jsonl --out run
model: meta-llama/Llama-2-7b-hf
parallel: zero
dtype: bfloat16
activation_checkpointing: true
max_length: 2048
params: full
residual_dropout: 0.2
dropout_by_depth: true
epochs: 3
batch_size: 128
micro_batch_size: 2
lr: 1e-5
betas: [0.9, 0.95]
weight_decay: 0.1
warmup: 0.03
keep: 3
