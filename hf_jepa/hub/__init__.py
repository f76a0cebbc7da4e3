"""Publishing on the Hugging Face Hub: model cards, licences, uploads and checkpoint mirrors."""
