"""The ways of running a model, behind one interface."""
