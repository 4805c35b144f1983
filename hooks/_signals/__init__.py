"""From the gradients that hooks received to blocks of named signals."""
