"""Files into a store and out of it: one module for each format."""
