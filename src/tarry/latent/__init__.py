"""Latent-variable models, which give a bound on the likelihood."""
