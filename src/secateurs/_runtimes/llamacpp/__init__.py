"""llama.cpp as a runtime: GGUF files, and running them."""
