"""Supervised training of an encoder and a head, from random weights or from a pretrained model."""
