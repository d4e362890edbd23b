"""Running on several processes: their coordination, and DDP, FSDP, DeepSpeed's ZeRO and tensor parallelism."""
