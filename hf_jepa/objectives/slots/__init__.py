"""Ordered slots over a frozen encoder, and a decoder that draws images from them."""
