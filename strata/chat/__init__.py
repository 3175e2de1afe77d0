"""Text on its way to and from the model: tokenizer, chat template and output parsers."""
