# Four times the context, by linear RoPE scaling: LoRA, with the embedding and the norms trained whole.
#   torchrun --nproc-per-node 8 -m gradattr train --config train/llama2-7b-long-context --data books.jsonl --out run
model: meta-llama/Llama-2-7b-hf
parallel: fsdp
dtype: bfloat16
activation_checkpointing: true
rope_scaling: 4
max_length: 16384
params: lora
lora_rank: 64
lora_alpha: 128
lora_targets: [q_proj, k_proj, v_proj, o_proj]
modules_to_save: [embed_tokens, input_layernorm, post_attention_layernorm, norm]
steps: 1000
batch_size: 64
micro_batch_size: 1
lr: 2e-5
lora_lr: 1e-4
betas: [0.9, 0.95]
schedule: constant
warmup: 20
save_every: 100
keep: 3
