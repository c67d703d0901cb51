"""How the server combines replies: by their mean or by a robust rule, and under simulated attacks and delays."""
