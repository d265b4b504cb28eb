"""The process and its machine: logs, signals, files, the GPU's facts. Nothing here imports torch."""
