"""The networks. These files import only torch, transformers and each other."""
