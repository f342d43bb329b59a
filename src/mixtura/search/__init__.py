"""The search for the global optimum: initializations, split-and-merge moves and run ranking."""
