"""Encoders that a run trains as the classes of another library: ResNet, ConvNeXt and the models of timm."""
