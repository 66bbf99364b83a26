"""What users name: models in folders and on hubs, their tokenizers, and their own texts."""
