"""Writing one GGUF file that llama.cpp runs as it is."""
