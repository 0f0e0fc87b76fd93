"""compressed-tensors checkpoints, which vLLM, SGLang and transformers open."""
