"""Adapters to other frameworks. Each module needs the extra of its name; `accelerate` is part of `huggingface`."""
