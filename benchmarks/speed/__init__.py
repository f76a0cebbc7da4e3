"""How fast hf_jepa trains, beside other libraries."""
