"""The one copy of the weights that the torch engine and the learner share."""
