"""Making the ranks' models and optimizers equal."""
