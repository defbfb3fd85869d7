"""The model families, the description of a model that they give, and where its weights come from."""
