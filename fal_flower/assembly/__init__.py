"""From a config to its parts: the model, the recipe, the client and the strategy."""
