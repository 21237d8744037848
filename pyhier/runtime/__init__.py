"""Where and how work runs: devices, chunks, compiled code, process groups and checkpoints."""
