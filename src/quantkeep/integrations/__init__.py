"""Teaching transformers, diffusers, PEFT and accelerate to save and load through quantkeep."""
