"""Asks a server questions, grades its answers and stores them. `results.quality` judges them."""
