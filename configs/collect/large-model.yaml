# All parameters of a model that is tight on memory, into a folder of shards.
#   gradattr collect --config collect/large-model --model M --data train.jsonl
params: full
proj_dim: 8192
dtype: bfloat16
activation_checkpointing: true
max_length: 4096
out: train-store
