"""The ways to get a whole batch's result from the engine, and the choice between them."""
