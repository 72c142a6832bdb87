"""The settings, and the tuning profiles that store them."""
