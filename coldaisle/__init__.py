"""Run a GPU hall's cooling and its GPUs as one system."""
