"""What every layer uses: errors, the console, the base class of settings, files and the machine."""
