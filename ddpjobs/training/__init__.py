"""Everything that affects the training itself: data loading, gradients, random state and checkpoints."""
