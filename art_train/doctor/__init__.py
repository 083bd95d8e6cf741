"""`art-train doctor`: one real step on this machine, and what to fix if it goes wrong."""
