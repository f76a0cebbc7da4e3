objective:
  name: vjepa
