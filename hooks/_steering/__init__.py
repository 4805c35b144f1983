"""`steer`: applies the user's rules to the gradient at each timestep. Start at steering.py."""
