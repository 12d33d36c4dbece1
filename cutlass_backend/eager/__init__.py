"""Our kernels without torch.compile."""
