"""The model as a chain of units, and the engines that own their weights and update them."""
