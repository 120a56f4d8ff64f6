"""The minibatch training loop, checkpoints, devices and distributed training."""
