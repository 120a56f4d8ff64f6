"""Rules inside the training tools that people already use."""
