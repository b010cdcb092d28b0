"""What all optimizers share: ask and tell, and the ranks, log and warnings that attach to them."""
