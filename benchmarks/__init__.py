"""Speed and memory, as ratios from interleaved runs on whatever device JAX finds."""
