"""The MLX backend, through mlx-lm."""
