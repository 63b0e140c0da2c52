"""What changes the training itself: loaders, shares of a batch, gradients and checkpoints."""
