"""A fused atlas autoencoder layer."""
