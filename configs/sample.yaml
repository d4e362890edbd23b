# gradattr collect --config sample
proj_dim: 8192
