"""Samplers of the patches that I-JEPA and V-JEPA hide and predict."""
