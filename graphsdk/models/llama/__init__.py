"""The decoders that are built like Llama: rotary positions, RMS norms, and gated MLPs or mixtures of them."""
