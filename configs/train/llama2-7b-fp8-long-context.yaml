# Twice the context, by linear RoPE scaling, with every weight trained and the blocks' matrix products in float8.
# It needs the fp8 extra. Compiling fuses the conversions to float8, which otherwise cost much of the time saved.
#   torchrun --nproc-per-node 8 -m gradattr train --config train/llama2-7b-fp8-long-context --data books.jsonl --out run
model: meta-llama/Llama-2-7b-hf
parallel: fsdp
dtype: bfloat16
fp8: true
compile: true
activation_checkpointing: true
rope_scaling: 2
max_length: 8192
params: full
steps: 1000
batch_size: 64
micro_batch_size: 1
lr: 2e-5
betas: [0.9, 0.95]
schedule: constant
warmup: 20
save_every: 100
keep: 3
