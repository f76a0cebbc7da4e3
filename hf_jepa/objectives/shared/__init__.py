"""Networks, losses and settings that several training methods use."""
