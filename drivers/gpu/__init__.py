"""This machine's own GPUs, through NVML or nvidia-smi."""
