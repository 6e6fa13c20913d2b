"""Flax ports of pretrained Hugging Face models, for feature extraction and LoRA adapters."""
