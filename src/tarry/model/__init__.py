"""The decoder, and the methods that it is assembled from."""
